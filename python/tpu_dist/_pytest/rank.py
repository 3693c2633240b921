"""One rank of the pytest plugin's job. It collects the tests, and runs those that it is told to."""

import itertools
import os
from multiprocessing.connection import Client, Connection
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from tpu_dist import _environment

_is_one = False


def is_one() -> bool:
    return _is_one


def runs_on_ranks(item: pytest.Item) -> bool:
    return "tpu_rank" in getattr(item, "fixturenames", ())


class _Rank:
    def __init__(self, link: Connection, folder: str) -> None:
        self._link, self._folder = link, folder

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        """Reports, the cache, the debugger and xdist's workers are the first process's affair."""
        self._config = config
        off = dict.fromkeys(("usepdb", "trace", "cacheclear", "lf", "stepwise"), False)
        vars(config.option).update(
            off, xmlpath=None, numprocesses=0, dist="no", basetemp=f"{self._folder}/tmp"
        )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items if runs_on_ranks(item)}
        following = dict(itertools.pairwise(items.values()))
        self._link.send((_environment.required("RANK"), _environment.required("WORLD_SIZE")))
        while (name := self._link.recv()) is not None:
            if name not in items:
                raise pytest.UsageError(
                    f"this rank did not collect {name}: ids must be the same in every run"
                )
            # Under xdist the test may not be the one that the last left its fixtures standing for.
            session._setupstate.teardown_exact(items[name])
            runtestprotocol(items[name], nextitem=following.get(items[name]))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Fixtures of a wider scope than `tpu_rank` come before it, and may need the group too."""
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("tpu_dist")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if type(report) is pytest.TestReport or report.failed:
            self._link.send(
                self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            )


def main(folder: str, *arguments: str) -> None:
    global _is_one
    _is_one = True
    own = os.path.join(folder, str(_environment.required("RANK")))
    os.makedirs(own)
    with Client(os.path.join(folder, "socket")) as link:
        pytest.main(["-o", f"cache_dir={own}/cache", *arguments], [_Rank(link, own)])
