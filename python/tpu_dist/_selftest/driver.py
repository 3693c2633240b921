"""Runs the hardware self-test's job on this host, and writes the report however the job ends."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpu_dist import _core_cache
from tpu_dist._selftest import catalog, report
from tpu_dist._selftest.journal import Journal, Settings
from tpu_dist.cli import _jobs

SPARE_SECONDS = 60
"""Beyond the workers' own deadlines, for tpurun to restart them."""
SETTINGS_UNDER_TEST = [
    "TPU_DIST_FORMS",
    "TPU_DIST_HANDSHAKE",
    "TORCH_TPU_SPMD_HANDSHAKE_STAGE",
    "TPU_DIST_SPARSECORE",
    "TPU_DIST_SUBGROUPS",
    "TPU_DIST_TRANSFERS",
    "TPU_DIST_VOTE_GRACE",
    "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT",
]
"""The user's values of these would change the routes, or fill the cache."""

Result = dict[str, Any]


def _unstarted(name: str, status: str) -> Result:
    return {"name": name, "claim": catalog.claim(name), "status": status, "problems": [], "observed": []}


def _not_run(names: list[str], results: list[Result]) -> list[Result]:
    started = {result["name"] for result in results}
    return [_unstarted(name, "not run") for name in names if name not in started]


def _could_not_start(journal: Journal) -> bool:
    results = report.results(journal, journal.entries(), journal.settings().plan["world_size"])
    return [(result["name"], result["status"]) for result in results[-2:]] == [(catalog.START, "failed")] * 2


def _watch(
    job: "subprocess.Popen[bytes]", journal: Journal, show: Callable[[list[Result]], None]
) -> str | None:
    """Shows results as they settle. Gives what was wrong with the job's end, if anything."""
    settings, seen = journal.settings(), -1
    silence = max(settings.start_seconds, settings.check_seconds) + SPARE_SECONDS
    deadline = time.monotonic() + silence
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = job.wait(1)
            # tpurun gives up on a start that fails twice alike, which is no fault of the job's end.
            return f"tpurun exited with code {code}" if code and not _could_not_start(journal) else None
        if len(entries := journal.entries()) != seen:
            seen, deadline = len(entries), time.monotonic() + silence
            show(report.settled(report.results(journal, entries, settings.plan["world_size"])))
    return f"the job did nothing for {silence:g} s"


def _conclude(journal: Journal, ending: str | None) -> list[Result]:
    """Every check's result, those that never started included."""
    settings, entries = journal.settings(), journal.entries()
    results = report.results(journal, entries, settings.plan["world_size"])
    exits = [result for result in results if result["name"] == catalog.EXIT]
    results = [result for result in results if result not in exits]
    results += _not_run(settings.checks, results)
    if ending is None and exits and journal.restarted_after_exit.exists():
        ending = "a rank crashed or hung as it exited"
    if ending is not None:
        log = exits[0]["log"] if exits else report.log_between(journal, 0, None)
        problems = [{"ranks": [], "text": ending}]
        return [*results, _unstarted(catalog.EXIT, "failed") | {"problems": problems, "log": log}]
    return [*results, _unstarted(catalog.EXIT, "passed" if exits else "not run")]


def run(
    settings: Settings,
    flags: list[str],
    output: Path,
    installation: list[Any],
    show: Callable[[Result], None],
) -> bool:
    """Whether the self-test passed. `flags` choose the job, and `show` gets each result once."""
    shown = 0

    def show_new(results: list[Result]) -> None:
        nonlocal shown
        for result in results[shown:]:
            show(result)
        shown = max(shown, len(results))
        # If this process is killed, the file still holds what is known.
        unknown = _not_run([*settings.checks, catalog.EXIT], results)
        report.write(output, settings, installation, results + unknown)

    show_new([])
    with tempfile.TemporaryDirectory(prefix="tpu-dist-self-test-") as folder:
        journal, cache = Journal(Path(folder)), _core_cache.choose(Path(folder).name)
        journal.save_settings(settings)
        env = _jobs.environment(without=SETTINGS_UNDER_TEST) | {
            _core_cache.VARIABLE: cache,
            "TORCHINDUCTOR_CACHE_DIR": os.path.join(folder, "graphs"),
            "TMPDIR": folder,
        }
        # Each check may end its workers, and each new set may fail to start once.
        restarts = 2 * len(settings.checks) + 3
        command = _jobs.command(
            *flags,
            f"--max-restarts={restarts}",
            "--shutdown-timeout=5",
            f"--rdzv-conf=join_timeout={settings.start_seconds:g}",
            *["-m", "tpu_dist._selftest.worker", folder],
        )
        previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        with journal.log.open("wb") as log:
            job = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        ending: str | None = "the self-test was interrupted"
        try:
            ending = _watch(job, journal, show_new)
        finally:
            _jobs.stop(job)
            signal.signal(signal.SIGTERM, previous)
            shutil.rmtree(_core_cache.ROOT / cache, ignore_errors=True)
            results = _conclude(journal, ending)
            passed = report.write(output, settings, installation, results)
    for result in results[shown:]:
        show(result)
    return passed
