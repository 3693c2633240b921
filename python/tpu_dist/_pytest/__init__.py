"""The pytest plugin: a test that uses the fixture `tpu_rank` runs on every rank of a job.

pytest loads it in every run, so it imports no torch. Each rank is a pytest of its own, with the same
arguments.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tpu_dist import _environment
from tpu_dist._pytest import job, rank

_JOB = pytest.StashKey[job.Job]()
_PATH_BYTES = 1 << 15


def pytest_addoption(parser: pytest.Parser) -> None:
    where = "the virtual slice for tests that use tpu_rank, or `real` for this host's TPUs"
    parser.addoption("--tpu-slice", metavar="SLICE", help=f"{where} (default: $TPU_DIST_VIRTUAL, or the ini)")
    parser.addini("tpu_slice", where, default="v5e:2x2")
    parser.addini(
        "tpu_timeout", "seconds for a test that uses tpu_rank, or for its job to start", default="600"
    )


@pytest.fixture
def tpu_rank() -> Iterator[int]:
    """Runs the test on every rank, with the default process group made. Gives the rank."""
    import torch.distributed as dist

    yield dist.get_rank()
    if dist.is_initialized():
        # A fault in a launch belongs to the test that made it.
        dist.barrier()


@pytest.fixture
def tpu_tmp_path(tpu_rank: int, tmp_path: Path) -> Path:
    """A folder that all ranks share. Each has a `tmp_path` of its own."""
    from tpu_dist import _gather

    return Path(_gather.all_gather_json(str(tmp_path), _PATH_BYTES)[0])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if not rank.runs_on_ranks(item) or rank.is_one():
        return None
    config = item.config
    if _JOB not in config.stash:
        name = (
            config.getoption("tpu_slice")
            or _environment.text("TPU_DIST_VIRTUAL")
            or config.getini("tpu_slice")
        )
        config.stash[_JOB] = job.Job(config, name, float(config.getini("tpu_timeout")))
        config.add_cleanup(config.stash[_JOB].stop)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = config.stash[_JOB].run(item)
    # An earlier test of this process may have left its fixtures standing for this one.
    session: Any = item.session
    ending = pytest.CallInfo.from_call(lambda: session._setupstate.teardown_exact(nextitem), "teardown")
    if ending.excinfo is not None:
        reports[-1] = pytest.TestReport.from_item_and_call(item, ending)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
