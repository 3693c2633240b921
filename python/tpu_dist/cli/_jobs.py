"""The jobs that `doctor` and `bench` start through tpurun."""

import contextlib
import json
import subprocess
from collections.abc import Iterable
from typing import Any

from tpu_dist import _environment
from tpu_dist.cli._programs import program

THIS_HOST = ["--standalone"]
"""Never waits for the other hosts of a slice or a Slurm step."""
PLAN_SECONDS = 120
STOP_SECONDS = 15


def on_cpus(ranks: int) -> list[str]:
    return [*THIS_HOST, "--no-tpu", "--nproc-per-node", str(ranks)]


def on_virtual(name: str) -> list[str]:
    return [*THIS_HOST, "--virtual", name]


def command(*words: str) -> list[str]:
    return [program("tpurun"), *words]


def environment(without: Iterable[str] = ()) -> dict[str, str]:
    """This process's, less the variables that would describe another job to tpurun or its workers."""
    dropped = {"TPU_DIST_VIRTUAL", "TPU_DIST_VIRTUAL_SLICES", *without}
    return {
        name: value
        for name, value in _environment.variables().items()
        if name not in dropped and not name.startswith("PET_")
    }


def plan(*flags: str) -> dict[str, Any]:
    """The job that tpurun would start with these flags. Its refusal is raised as a `ValueError`."""
    dry_run = command("--dry-run", "--json", *flags, "--no-python", program("tpurun"))
    try:
        done = subprocess.run(
            dry_run, capture_output=True, text=True, errors="replace", timeout=PLAN_SECONDS, env=environment()
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"tpurun made no plan within {PLAN_SECONDS} s") from None
    if done.returncode:
        raise ValueError(done.stderr.strip())
    return dict(json.loads(done.stdout))


def stop(job: "subprocess.Popen[Any]") -> None:
    """tpurun ends its workers on either signal."""
    job.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(STOP_SECONDS)
    job.kill()
    job.wait(STOP_SECONDS)
