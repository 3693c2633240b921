"""The pytest plugin's job: it starts the ranks once, has them run each test, and merges their reports."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pytest

from tpu_dist import _environment
from tpu_dist.cli._programs import program

_GRACE_SECONDS = 3
"""How long the other ranks may go on after one has failed. They may be waiting for it."""
_STOP_SECONDS = 20
_LOG_BYTES = 6000
_SET_PDEATHSIG = 1
_RANK = "import sys, tpu_dist._pytest.rank as rank; rank.main(*sys.argv[1:])"


class _Lost(Exception):
    """The job cannot go on."""


class Job:
    def __init__(self, config: pytest.Config, slice_name: str, timeout: float) -> None:
        self._config, self._slice, self._timeout = config, slice_name, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._links: dict[int, Connection] = {}
        self._failed_start: str | None = None

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tpu-dist-pytest-")
        folder, invocation = self._folder.name, self._config.invocation_params
        where = ["--nproc-per-node", "tpu"] if self._slice == "real" else [f"--virtual={self._slice}"]
        env = {name: value for name, value in _environment.variables().items() if name != "TPU_DIST_VIRTUAL"}
        if self._slice != "real" and (slices := _environment.number("TPU_DIST_VIRTUAL_SLICES")):
            where.append(f"--slices={slices}")
        command = [
            program("tpurun"),
            "--standalone",
            *where,
            "--no-python",
            sys.executable,
            "-P",
            "-c",
            _RANK,
            folder,
        ]
        # `python -m pytest` adds a folder, and so may whoever calls `pytest.main`.
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        with socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as listener:
            with Path(folder, "log").open("wb") as log:
                self._process = subprocess.Popen(
                    [*command, *invocation.args],
                    cwd=invocation.dir,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # A pytest that is killed must not leave a job that holds the chips.
                    preexec_fn=functools.partial(ctypes.CDLL(None).prctl, _SET_PDEATHSIG, signal.SIGTERM),
                )
            self._accept(listener, self._process)

    def _accept(self, listener: socket.socket, process: subprocess.Popen[bytes]) -> None:
        deadline, size, unnamed = time.monotonic() + self._timeout, None, list[Connection]()
        while len(self._links) != size:
            if process.poll() is not None or time.monotonic() > deadline:
                raise _Lost("the ranks did not start")
            waiting: list[Any] = [listener, *unnamed]
            for ready in wait(waiting, 0.1):
                if ready is listener:
                    unnamed.append(Connection(listener.accept()[0].detach()))
                elif isinstance(ready, Connection):
                    unnamed.remove(ready)
                    with contextlib.suppress(EOFError, ConnectionError):
                        rank, size = ready.recv()
                        self._links[rank] = ready

    def _gather(self, name: str, reports: list[tuple[int, pytest.TestReport]]) -> None:
        """Adds the ranks' reports as they come, until each has torn the test down."""
        running, deadline = (
            {link: rank for rank, link in self._links.items()},
            time.monotonic() + self._timeout,
        )
        for link in running:
            # The loss of a rank shows below.
            with contextlib.suppress(ConnectionError):
                link.send(name)
        while running:
            if not (ready := wait(list(running), max(deadline - time.monotonic(), 0))):
                raise _Lost(
                    f"ranks {sorted(running.values())} did not finish in {self._timeout:g} s (tpu_timeout)"
                )
            for link in [link for link in running if link in ready]:
                try:
                    data = link.recv()
                except (EOFError, ConnectionError):
                    raise _Lost(f"the process of rank {running[link]} ended") from None
                report = self._config.hook.pytest_report_from_serializable(config=self._config, data=data)
                reports.append((running[link], report))
                if report.failed:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                if report.when == "teardown":
                    del running[link]

    def run(self, item: pytest.Item) -> list[pytest.TestReport]:
        """One report for each phase of the test. After a failure, the next test gets a new job."""
        reports: list[tuple[int, pytest.TestReport]] = []
        if self._process is None and self._failed_start is None:
            self._failed_start = self._attempt(self._start)
        lost = self._failed_start or self._attempt(lambda: self._gather(item.nodeid, reports))
        merged = _merge(item, reports, lost)
        if any(report.failed for report in merged) or any(hasattr(each, "wasxfail") for _, each in reports):
            self.stop(gently=False)
        return merged

    def _attempt(self, action: Callable[[], None]) -> str | None:
        """Gives why the job was lost, if it was."""
        try:
            action()
        except _Lost as error:
            return f"{error}. The job's output ends:\n{self._end_of_log()}"
        except BaseException:
            self.stop(gently=False)
            raise
        return None

    def _end_of_log(self) -> str:
        if self._process is not None:
            # tpurun says why a rank has died as it ends.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
        with Path(self._folder.name, "log").open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            return log.read().decode(errors="replace")

    def stop(self, gently: bool = True) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        for link in self._links.values() if gently else ():
            with contextlib.suppress(ConnectionError):
                link.send(None)
        for end in (lambda: None, process.terminate, process.kill)[0 if gently else 1 :]:
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        while self._links:
            self._links.popitem()[1].close()
        self._folder.cleanup()


def _merge(
    item: pytest.Item, reports: list[tuple[int, pytest.TestReport]], lost: str | None
) -> list[pytest.TestReport]:
    """The first failure to arrive speaks for the test: the others may only follow from it."""

    def made(when: Any, why: str | None = None) -> pytest.TestReport:
        keywords: dict[str, Any] = dict.fromkeys(item.keywords, 1)
        return pytest.TestReport(
            item.nodeid, item.location, keywords, "failed" if why else "passed", why, when
        )

    def is_telling(report: pytest.TestReport) -> bool:
        return report.failed or (hasattr(report, "wasxfail") and report.skipped)

    telling = next(((rank, report) for rank, report in reports if is_telling(report)), None)
    if telling is not None:
        rank, report = telling
        failed = sorted({rank for rank, each in reports if each.failed})
        report.sections.append(("tpu_rank", f"This is rank {rank}'s report. Ranks that failed: {failed}"))
        before = {"setup": [], "call": ["setup"], "teardown": ["setup", "call"]}[str(report.when)]
        return [*map(made, before), report, *([] if report.when == "teardown" else [made("teardown")])]
    if lost is not None:
        return [made("setup"), made("call", lost), made("teardown")]
    # A test that only some ranks skip has run.
    speaker = min(reports, key=lambda pair: (not (pair[1].when == "call" and pair[1].passed), pair[0]))[0]
    return [report for rank, report in reports if rank == speaker]
