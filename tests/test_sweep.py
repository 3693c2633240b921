"""The part of the sweep that is float32 and eager. `make test-sweep` runs all of it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pool import ROOT


def sweep(*args):
    command = [sys.executable, "-m", "sweep", "--dtypes", "float32", "--modes", "eager", *args]
    return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=1500)


@pytest.mark.long
@pytest.mark.timeout(1600)
def test_no_entry_differs_from_the_cpu_or_raises_unlisted():
    halves = [
        ("--samples", "8", "--parts", "modules", "sizes", "optimizers", "composites", "distributions"),
        ("--samples", "3", "--parts", "operators"),
    ]
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda args: sweep(*args), halves))
    for run, at_least in zip(runs, (165, 520), strict=True):
        assert run.returncode == 0, run.stdout + run.stderr[-2000:]
        assert int(re.search(r"(\d+) same", run.stdout)[1]) >= at_least, run.stdout


def test_it_finds_a_buffer_that_a_kernel_leaves_alone(monkeypatch):
    monkeypatch.setenv("TEST_WITHOUT_PATCH", "aten::native_batch_norm")
    run = sweep("--parts", "modules", "--only", "^nn.(BatchNorm1d|Mish|Tanh)$", "--samples", "1")
    assert run.returncode == 1 and "differs modules nn.BatchNorm1d float32 eager ['buffers']" in run.stdout
    assert "1 same" in run.stdout and "1 listed as missing" in run.stdout
