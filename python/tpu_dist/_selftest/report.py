"""The one file that the hardware self-test leaves."""

import itertools
import json
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tpu_dist import _environment, _native
from tpu_dist._packages import version_of
from tpu_dist._selftest import catalog
from tpu_dist._selftest.journal import Entry, Journal, Settings

FORMAT = 1
MAX_LOG_BYTES = 24 << 10
MAX_PROBLEMS = 24
PACKAGES = ["torch", "torch-tpu", "libtpu", "xla-cpu-pjrt"]
VARIABLES = [
    "TPU_ACCELERATOR_TYPE",
    "TPU_TOPOLOGY",
    "TPU_WORKER_ID",
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TORCH_TPU_TOPOLOGY",
    "MEGASCALE_NUM_SLICES",
    "MEGASCALE_SLICE_ID",
    "LIBTPU_INIT_ARGS",
]
"""The only variables that the report holds."""
JOB_SECRET = re.compile(r"\b[0-9a-f]{64}\b")
SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL", re.IGNORECASE)


def _by_rank(findings: Iterable[tuple[int, Any]]) -> list[tuple[list[int], Any]]:
    """Each distinct finding once, with the ranks that made it."""
    ranks = defaultdict(list)
    for rank, finding in findings:
        ranks[json.dumps(finding)].append(rank)
    return [(sorted(set(those)), json.loads(finding)) for finding, those in ranks.items()]


def _result(entries: list[Entry], world_size: int) -> dict[str, Any]:
    """One check in one set of workers."""

    def those(event: str) -> list[Entry]:
        return [entry for entry in entries if entry.event == event]

    found = _by_rank((entry.rank, entry.detail) for entry in sorted(those("problem"), key=lambda e: e.time))
    problems = [{"ranks": ranks, "text": text} for ranks, text in found[:MAX_PROBLEMS]]
    unfinished = sorted(set(range(world_size)) - {entry.rank for entry in those("finished")})
    if unfinished:
        problems.append({"ranks": unfinished, "text": "did not finish: a rank crashed, or ran out of time"})
    observed: dict[int, dict[str, Any]] = defaultdict(dict)
    for entry in those("observed"):
        observed[entry.rank] |= entry.detail
    skipped = those("skipped")
    started = {entry.rank: entry.time for entry in those("started")}
    seconds = max(entry.time - started[entry.rank] for entry in entries if entry.rank in started)
    return {
        "name": entries[0].check,
        "claim": catalog.claim(entries[0].check),
        "status": "failed" if problems else "skipped" if skipped else "passed",
        **({"reason": skipped[0].detail} if skipped else {}),
        "attempt": entries[0].attempt,
        "seconds": round(seconds, 2),
        "finished": not unfinished,
        "problems": problems,
        "observed": [{"ranks": ranks, "values": values} for ranks, values in _by_rank(observed.items())],
    }


def log_between(journal: Journal, start: int, end: int | None) -> list[str]:
    """The last lines of that part of the log."""
    end = journal.log.stat().st_size if end is None else end
    is_cut, start = start < end - MAX_LOG_BYTES, max(start, end - MAX_LOG_BYTES)
    with journal.log.open("rb") as file:
        file.seek(start)
        lines = file.read(max(end - start, 0)).decode(errors="replace").splitlines()
    # Part of a line could hold part of a secret, which would not be recognised.
    return lines[1:] if is_cut else lines


def results(journal: Journal, entries: list[Entry], world_size: int) -> list[dict[str, Any]]:
    """Of every check that has started, in order."""
    runs = defaultdict(list)
    for entry in entries:
        runs[entry.attempt, entry.check].append(entry)
    order = [catalog.START, *catalog.CHECKS, catalog.EXIT]
    ordered = [runs[key] for key in sorted(runs, key=lambda key: (key[0], order.index(key[1])))]
    starts = [min(entry.detail for entry in run if entry.event == "started") for run in ordered]
    made = [_result(run, world_size) for run in ordered]
    for result, start, end in zip(made, starts, [*starts[1:], None], strict=False):
        if result["status"] == "failed":
            result["log"] = log_between(journal, start, end)
    return made


def settled(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The results that can no longer change: every rank has finished, or the workers have been replaced."""

    def is_settled(result: dict[str, Any]) -> bool:
        return result["name"] != catalog.EXIT and bool(
            result["finished"] or result["attempt"] < results[-1]["attempt"]
        )

    return list(itertools.takewhile(is_settled, results))


def _without_secrets(value: Any, secrets: list[str]) -> Any:
    """A log or an error may quote anything, the job's secret included."""
    if isinstance(value, dict):
        return {name: _without_secrets(each, secrets) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_secrets(each, secrets) for each in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, "<removed>")
        return JOB_SECRET.sub("<removed>", value)
    return value


def write(path: Path, settings: Settings, installation: list[Any], checks: list[dict[str, Any]]) -> bool:
    """Whether the self-test passed."""
    passed = bool(checks) and all(check["status"] in ("passed", "skipped") for check in checks)
    passed &= all(line["status"] != "failed" for line in installation)
    timed = [found["values"] for check in checks if check["name"] == "timings" for found in check["observed"]]
    report = {
        "format": FORMAT,
        "passed": passed,
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "tpu-dist": _native.VERSION,
            "python": platform.python_version(),
            **{package: version_of(package) for package in PACKAGES},
        },
        "host": {
            "kernel": platform.release(),
            "machine": platform.machine(),
            "vector_unit": _native.VECTOR_UNIT,
            "cpus": len(os.sched_getaffinity(0)),
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "variables": {
                name: value for name, value in _environment.variables().items() if name in VARIABLES
            },
        },
        "job": settings.plan,
        "installation": installation,
        "checks": [check | {"observed": []} if check["name"] == "timings" else check for check in checks],
        "timings": [row for rows in timed for row in rows.values()],
    }
    # Line by line, as logs are kept.
    values = (value for name, value in _environment.variables().items() if SECRET_NAME.search(name))
    secrets = [line.strip() for value in values for line in value.splitlines()]
    safe = _without_secrets(report, [secret for secret in secrets if len(secret) >= 8])
    path.write_text(json.dumps(safe, indent=1) + "\n")
    return passed
