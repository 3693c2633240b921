"""Check this installation, run a small job, and say how to mend what is wrong.

On a TPU host the job runs on the real devices. Its output is what to attach to a report.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tpu_dist import _native
from tpu_dist.cli._programs import program

DEADLINE_SECONDS = 300
INSTALL = 'pip install "tpu-dist[tpu]"'
PACKAGE = Path(__file__).parent.parent
# For the children, which import torch. This process does not, so that it works where torch is broken.
PROBE = """
import json, torch
from torch_tpu._loader import hardware
from tpu_dist._core import seams
print(json.dumps([hardware.get_tpu_device_count(), list(seams.REQUIRED)]))
"""


class Report:
    def __init__(self) -> None:
        self.faults = 0

    def line(self, healthy: bool | None, subject: str, finding: str, remedy: str = "") -> bool:
        """`None` is for something that is missing but optional."""
        self.faults += healthy is False
        print(f"{ {True: 'ok', False: 'FAIL', None: '--'}[healthy]:4}  {subject:14} {finding}", flush=True)
        if not healthy and remedy:
            print(f"{'':21}{remedy}", flush=True)
        return bool(healthy)

    def package(self, name: str, supported: tuple[str, ...], remedy: str, required: bool = False) -> bool:
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return self.line(False if required else None, name, "not installed", f"for tpu tensors: {remedy}")
        return self.line(version.startswith(supported), name, version, f"unsupported; run: {remedy}")


def _run(command: list[str], **env: str) -> tuple[bool, str]:
    """Whether it succeeded; and its output if so, or else the end of its errors."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE_SECONDS,
            env={**os.environ, **env},
        )
    except subprocess.TimeoutExpired:
        return False, f"no result within {DEADLINE_SECONDS} s"
    return (
        (True, done.stdout)
        if done.returncode == 0
        else (False, "\n" + "\n".join(done.stderr.splitlines()[-25:]))
    )


def _shared_memory(report: Report) -> None:
    folder = os.environ.get("TPU_DIST_SHM_DIR", "/dev/shm")
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    share = _native.SHARED_BYTES_PER_RANK
    finding = f"{free >> 20} MiB free in {folder}; each rank of each group takes {share >> 10} KiB"
    report.line(
        free >= 8 * share,
        "shared memory",
        finding,
        "enlarge it (in Docker: --shm-size), or set TPU_DIST_SHM_DIR",
    )


def _core(report: Report) -> int:
    """Checks torch-tpu's seams, and gives the number of real devices."""
    passed, output = _run([sys.executable, "-c", PROBE], TPU_SKIP_MDS_QUERY="1", TPU_DIST_VIRTUAL="")
    if not report.line(passed, "core seams", "all there" if passed else output, f"run: {INSTALL}"):
        return 0
    devices, seams = json.loads(output.splitlines()[-1])
    for seam in seams:
        report.line(True, "", f"torch_tpu.{seam}")
    report.line(
        True if devices else None,
        "TPU devices",
        str(devices or "none"),
        "use: tpurun --virtual v5e:2x2 SCRIPT",
    )
    return int(devices)


def _self_test(report: Report, subject: str, flags: list[str], device: str, **env: str) -> None:
    bench = ["-m", "tpu_dist", "bench", "--device", device, "--peers", "--sizes", "1M", "--seconds", "0.01"]
    passed, output = _run([program("tpurun"), *flags, *bench], **env)
    finding = "five collectives gave the right results" if passed else output
    report.line(
        passed,
        subject,
        finding,
        "mend the lines above first; docs/troubleshooting.md lists errors by message",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    report = Report()
    report.line(
        True,
        "tpu-dist",
        f"{_native.VERSION}, Python {platform.python_version()}, {platform.machine()}, {_native.VECTOR_UNIT}",
    )
    has_torch = report.package("torch", ("2.15.", "2.16."), 'pip install "torch>=2.15,<2.17"', required=True)
    has_core = report.package("torch-tpu", ("0.2.0",), INSTALL)
    report.package("libtpu", ("",), INSTALL)
    has_engine = report.package("xla-cpu-pjrt", ("0.0.1",), INSTALL)
    plugin = PACKAGE / "libtpu_dist_virtual_slice.so"
    has_plugin = report.line(plugin.is_file(), "plugin", str(plugin), "it is missing; reinstall tpu-dist")
    _shared_memory(report)
    devices = _core(report) if has_torch and has_core else 0
    if has_torch:
        _self_test(report, "CPU job", ["--nproc-per-node", "2"], "cpu", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    if has_torch and has_core and has_engine and has_plugin:
        _self_test(report, "virtual job", ["--virtual", "v5p:1x2x1"], "tpu")
    if devices:
        _self_test(report, "TPU job", [], "tpu")
    return int(report.faults > 0)
