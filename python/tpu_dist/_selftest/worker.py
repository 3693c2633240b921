"""One rank of the hardware self-test: `python -m tpu_dist._selftest.worker FOLDER`, under tpurun."""

import errno
import faulthandler
import importlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpu_dist import _environment
from tpu_dist._selftest.catalog import CHECKS, EXIT, START
from tpu_dist._selftest.findings import Findings
from tpu_dist._selftest.journal import Entry, Event, Journal

if TYPE_CHECKING:
    from tpu_dist._selftest.context import Context

MAX_FAILED_STARTS = 2
CHIP_SECONDS = 10


class Recorded(Findings):
    """Findings that reach the journal at once. The process ends with its stacks if the check overruns."""

    def __init__(self, journal: Journal, check: str, seconds: float) -> None:
        super().__init__()
        faulthandler.dump_traceback_later(seconds, exit=True)
        self.journal, self.check = journal, check
        self.rank, self.attempt = (
            _environment.required("RANK"),
            _environment.required("TORCHELASTIC_RESTART_COUNT"),
        )
        self.entries: list[Entry] = []
        self.record("started", journal.log.stat().st_size)

    def record(self, event: Event, detail: Any = None) -> None:
        self.entries.append(Entry(self.check, self.attempt, self.rank, event, time.time(), detail))
        self.journal.write(f"{self.attempt}-{self.rank}", self.entries[-1:])


def _wait_for_chip(files: list[str]) -> float:
    """The seconds for which the kernel kept this rank's device file busy."""
    started = time.monotonic()
    while files and time.monotonic() - started < CHIP_SECONDS:
        try:
            # Local ranks may count through all containers of a host.
            os.close(os.open(files[_environment.required("LOCAL_RANK") % len(files)], os.O_RDWR))
            break
        except OSError as error:
            if error.errno != errno.EBUSY:
                break
        time.sleep(0.05)
    return time.monotonic() - started


def _finish(context: "Context", findings: Recorded) -> None:
    """Tells every host what this rank found, and ends the process if the check asks for that."""
    findings.record("finished")
    others, any_raised = context.exchange(findings.check, findings.entries, findings.raised)
    findings.journal.write(f"{findings.attempt}-{findings.rank}", others)
    context.meet(f"{findings.check}/written")
    if context.ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if any_raised:
        # The group may be broken, so the next check gets new processes.
        os._exit(1)


def main(journal: Journal) -> None:
    faulthandler.enable()
    settings, earlier = journal.settings(), journal.entries()
    attempt = _environment.required("TORCHELASTIC_RESTART_COUNT")
    earlier = [entry for entry in earlier if entry.attempt < attempt]
    last_good = max((entry.attempt for entry in earlier if entry.check != START), default=-1)
    if attempt - last_good > MAX_FAILED_STARTS:
        return

    findings = Recorded(journal, START, settings.start_seconds)
    with findings.catching("starting"):
        chip_wait = _wait_for_chip(settings.plan["device_files"])
        context = importlib.import_module("tpu_dist._selftest.context").Context(settings, earlier, chip_wait)
        context.start(findings)
    if findings.raised:
        os._exit(1)
    _finish(context, findings)

    tried = {entry.check for entry in earlier}
    if context.from_first_rank("exit failed", EXIT in tried):
        journal.restarted_after_exit.touch()
        context.meet("exit failed/noted")
        os._exit(0)
    for name in context.from_first_rank("pending", [name for name in settings.checks if name not in tried]):
        check, findings = CHECKS[name], Recorded(journal, name, settings.check_seconds)
        context.findings = findings
        if context.size < check.min_ranks:
            findings.skip(f"it needs {check.min_ranks} devices")
        else:
            module, function = check.function.split(".")
            with findings.catching(name):
                getattr(importlib.import_module(f"tpu_dist._selftest.{module}"), function)(context)
        _finish(context, findings)
    # Only the driver can see how this ends.
    Recorded(journal, EXIT, settings.check_seconds)


if __name__ == "__main__":
    main(Journal(Path(sys.argv[1])))
