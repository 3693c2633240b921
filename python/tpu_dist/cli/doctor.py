"""Check this installation, run small jobs, and say how to mend what is wrong.

On a TPU host one job runs on this host's devices. With --hardware it runs a self-test of a few minutes
instead, and writes one file to attach to a report; on a slice of several hosts, run that on every host.
"""

import argparse
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from tpu_dist import _environment, _native, _patches
from tpu_dist._packages import version_of
from tpu_dist._selftest import catalog, driver, quick
from tpu_dist._selftest import report as report_file
from tpu_dist._selftest.journal import Settings
from tpu_dist.cli import _jobs

DEADLINE_SECONDS = 300
PART_OF_SLICE_SECONDS = 120
"""For a host that runs without the rest of its slice, which libtpu may wait for."""
SELF_TEST_SLICE = "v5e:2x2"
# For a child, which imports torch. This process does not, so that it works where torch is broken.
PROBE = """
import json, torch
from tpu_dist._core import seams
seams.check()
print(json.dumps([seams.hardware.get_tpu_device_count(), list(seams.REQUIRED)]))
"""


class Report:
    def __init__(self) -> None:
        self.lines: list[dict[str, str]] = []

    @property
    def has_faults(self) -> bool:
        return any(line["status"] == "failed" for line in self.lines)

    def line(self, healthy: bool | None, subject: str, finding: str, remedy: str = "") -> bool:
        """`None` is for something that is missing but optional."""
        status = {True: "passed", False: "failed", None: "skipped"}[healthy]
        self.lines.append({"subject": subject, "status": status, "finding": finding})
        print(f"{ {True: 'ok', False: 'FAIL', None: '--'}[healthy]:4}  {subject:14} {finding}", flush=True)
        if not healthy and remedy:
            print(textwrap.indent(remedy, " " * 21), flush=True)
        return bool(healthy)

    def package(self, name: str, supported: tuple[str, ...], remedy: str, required: bool = False) -> bool:
        if (version := version_of(name)) is None:
            return self.line(False if required else None, name, "not installed", f"for tpu tensors: {remedy}")
        return self.line(version.startswith(supported), name, version, f"unsupported; run: {remedy}")


def _run(command: list[str], seconds: float = DEADLINE_SECONDS, **env: str) -> tuple[int | None, str]:
    """Its exit code, if it ended; and its output if it succeeded, or else the end of its errors."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            env=_jobs.environment() | env,
        )
    except subprocess.TimeoutExpired:
        return None, f"no result within {seconds} s"
    if done.returncode == 0:
        return 0, done.stdout
    return done.returncode, "\n" + "\n".join(done.stderr.splitlines()[-25:])


def _libtpu(report: Report, is_needed: bool) -> bool:
    if chosen := _environment.text("TPU_LIBRARY_PATH"):
        # The loader searches for a bare name.
        is_there = "/" not in chosen or os.path.isfile(chosen)
        return report.line(
            is_there, "libtpu", f"TPU_LIBRARY_PATH names {chosen}", "that is no file; unset it"
        )
    if library := _environment.libtpu_package():
        return report.line(True, "libtpu", version_of("libtpu") or library)
    if is_needed:
        finding = "not installed, and this host has TPUs"
        return report.line(False, "libtpu", finding, f"run: {_native.install_command()}")
    return report.line(None, "libtpu", "not installed; only real TPUs and `tpu-dist check` need it")


def _settings(report: Report) -> None:
    """Says nothing unless a variable is wrong."""
    try:
        for sentence in _native.audit_settings():
            report.line(None, "settings", sentence)
    except ValueError as error:
        report.line(False, "settings", str(error))


def _shared_memory(report: Report) -> None:
    folder = _environment.required("TPU_DIST_SHM_DIR")
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    share = _native.SHARED_BYTES_PER_RANK
    finding = f"{free >> 20} MiB free in {folder}; each rank of each group takes {share >> 10} KiB"
    report.line(
        free >= 8 * share,
        "shared memory",
        finding,
        "enlarge it (in Docker: --shm-size), or set TPU_DIST_SHM_DIR",
    )


def _core(report: Report) -> None:
    code, output = _run([sys.executable, "-c", PROBE], TPU_SKIP_MDS_QUERY="1")
    if code != 0:
        report.line(False, "private names", output, f"run: {_native.install_command()}")
        return
    devices, seams = json.loads(output.splitlines()[-1])
    report.line(True, "private names", f"all there; torch-tpu counts {devices} TPU devices")
    for seam in seams:
        report.line(True, "", f"torch_tpu.{seam}")


def _own_devices(report: Report) -> dict[str, Any] | None:
    """The plan of a job on this host's TPUs alone, if it has any."""
    try:
        plan = _jobs.plan(*_jobs.THIS_HOST)
    except ValueError as error:
        report.line(False, "TPU devices", str(error))
        return None
    if plan["device_files"]:
        report.line(True, "TPU devices", f"{plan['workers']}, which form {plan['slice']}")
        return plan
    hint = "use: tpurun --virtual v5e:2x2 SCRIPT"
    report.line(None, "TPU devices", "; ".join(["none", *plan["notes"]]), hint)
    return None


def _is_whole_slice(report: Report) -> bool:
    advice = "to test the whole slice, run this on every host of it: tpu-dist doctor --hardware"
    try:
        plan = _jobs.plan()
    except ValueError as error:
        return report.line(None, "slice", str(error), f"once that is fixed, {advice}")
    if plan["hosts_per_slice"] > 1:
        finding = f"{plan['slice']} has {plan['hosts_per_slice']} hosts, and only this one is checked"
        return report.line(None, "slice", finding, advice)
    return True


def _quick_job(
    report: Report, subject: str, flags: list[str], device: str, may_not_start: bool = False, **env: str
) -> dict[str, str]:
    """Gives the status of each patch in the job's first rank."""
    with tempfile.TemporaryDirectory() as folder:
        statuses = Path(folder, "patches.json")
        command = _jobs.command(*flags, "-m", quick.__name__, device, str(statuses))
        code, output = _run(command, PART_OF_SLICE_SECONDS if may_not_start else DEADLINE_SECONDS, **env)
        if code == 0:
            checked = "the collectives and matrix products" if device == "tpu" else "the collectives"
            report.line(True, subject, f"{checked} gave the right results")
        elif may_not_start and not statuses.exists():
            report.line(None, subject, f"this host did not run alone, which its slice may forbid: {output}")
        else:
            remedy = "fix the lines above first; docs/troubleshooting.md lists errors by message"
            report.line(False, subject, output, remedy)
        return dict(json.loads(statuses.read_text())) if statuses.exists() else {}


def _print_patches(statuses: dict[str, str]) -> None:
    print(
        "\nWhat tpu-dist changes in other packages"
        + (", and each one's status in the last job:" if statuses else ":")
    )
    for patch in _patches.TABLE:
        status = f" [{statuses[patch.target]}]" if patch.target in statuses else ""
        print(f"  {patch.target}{status}\n      {patch.reason}. For {patch.versions}; at {patch.when}.")


def _show_check(report: Report, check: dict[str, Any]) -> None:
    healthy = {"passed": True, "failed": False}.get(check["status"])
    finding = (
        check["claim"] if healthy is not None else f"not run: {check.get('reason', 'the job had ended')}"
    )
    problems = [
        f"ranks {problem['ranks']}: {problem['text']}" if problem["ranks"] else problem["text"]
        for problem in check["problems"][:3]
    ]
    report.line(healthy, check["name"], finding, "\n".join(problems))


def _self_test(report: Report, args: argparse.Namespace, can_run: bool) -> int:
    output, flags, plan = args.output or Path("tpu-dist-report.json"), _jobs.THIS_HOST, None
    virtual = args.virtual or (None if _own_devices(report) else SELF_TEST_SLICE)
    if virtual:
        flags = _jobs.on_virtual(virtual)
    elif not args.standalone:
        flags = []
    try:
        plan = _jobs.plan(*flags) if can_run else None
    except ValueError as error:
        report.line(False, "self-test", str(error))
    checks = catalog.select(args.checks or catalog.CHECKS)
    seconds = args.check_timeout or 180
    settings = Settings(checks, seconds, max(seconds, DEADLINE_SECONDS), plan or {})
    if plan is None:
        passed = report_file.write(output, settings, report.lines, [])
    else:
        where = f"a virtual {plan['slice']} slice, not on a TPU" if virtual else f"{plan['slice']} TPUs"
        print(f"\nThe self-test runs {plan['world_size']} ranks on {where}.", flush=True)
        if plan["hosts"] > 1:
            print(f"It waits for this command on all {plan['hosts']} hosts; --standalone tests one alone.")
        passed = driver.run(
            settings, flags, output, list(report.lines), lambda check: _show_check(report, check)
        )
    print(f"\nThe self-test {'passed' if passed else 'FAILED'}. The file to send is {output}")
    return int(not passed)


def _seconds(text: str) -> float:
    if not (math.isfinite(seconds := float(text)) and 1 <= seconds <= 86400):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 1 to 86400")
    return seconds


def _check_names(text: str) -> list[str]:
    names = text.lower().replace("_", "-").replace(",", " ").split()
    if not names or not set(names) <= set(catalog.CHECKS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of these: {', '.join(catalog.CHECKS)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hardware", action="store_true", help="run the self-test, and write its report")
    options = parser.add_argument_group("with --hardware")
    options.add_argument("--output", type=Path, metavar="FILE", help="default: tpu-dist-report.json")
    options.add_argument(
        "--virtual",
        metavar="SLICE",
        help=f"use a virtual slice (with no TPU, the default is {SELF_TEST_SLICE})",
    )
    options.add_argument("--standalone", action="store_true", help="test this host of a larger slice alone")
    options.add_argument(
        "--checks", type=_check_names, metavar="LIST", help="run only these, such as vote,fused"
    )
    options.add_argument(
        "--check-timeout", type=_seconds, metavar="SECONDS", help="the deadline of each check (default: 180)"
    )


def run(args: argparse.Namespace) -> int:
    options = ["output", "virtual", "standalone", "checks", "check_timeout"]
    if not args.hardware and (given := next((name for name in options if getattr(args, name)), None)):
        raise ValueError(f"--{given.replace('_', '-')} needs --hardware")
    report = Report()
    report.line(
        True,
        "tpu-dist",
        f"{_native.VERSION}, Python {platform.python_version()}, {platform.machine()}, {_native.VECTOR_UNIT}",
    )
    has_torch = report.package("torch", ("2.15.", "2.16."), 'pip install "torch>=2.15,<2.17"', required=True)
    install, uses_tpus = _native.install_command(), _native.has_tpus() and not args.virtual
    has_core = report.package("torch-tpu", ("0.2.0",), install, required=args.hardware)
    has_libtpu = _libtpu(report, uses_tpus)
    has_engine = report.package("xla-cpu-pjrt", ("0.0.1",), install)
    plugin = Path(_environment.PLUGIN)
    has_plugin = report.line(plugin.is_file(), "plugin", str(plugin), "it is missing; reinstall tpu-dist")
    _settings(report)
    _shared_memory(report)
    if args.hardware:
        return _self_test(report, args, has_torch and has_core and (has_libtpu or not uses_tpus))

    if has_torch and has_core:
        _core(report)
    own = _own_devices(report)
    is_whole_slice = own is not None and _is_whole_slice(report)
    statuses = {}
    if has_torch:
        _quick_job(report, "CPU job", _jobs.on_cpus(2), "cpu", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    if has_torch and has_core and has_engine and has_plugin:
        statuses = _quick_job(report, "virtual job", _jobs.on_virtual("v5p:1x2x1"), "tpu")
    if own and own["device_holders"]:
        report.line(None, "TPU job", f"not run, as the TPU is in use: {', '.join(own['device_holders'])}")
    elif own and has_torch and has_core and has_libtpu:
        statuses = _quick_job(report, "TPU job", _jobs.THIS_HOST, "tpu", not is_whole_slice) or statuses
    _print_patches(statuses)
    return int(report.has_faults)
