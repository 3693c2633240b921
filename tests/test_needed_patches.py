"""`needed_patches.py` names a test for every patch, and takes only that test's failure for a need."""

import subprocess
import sys

import needed_patches
import pytest
from pool import SITE
from tpu_dist import _patches


def test_every_patch_has_a_test():
    assert sorted(needed_patches.TESTS) == sorted(patch.target for patch in _patches.TABLE)


def test_every_named_test_exists(request):
    missing = {f"tests/{test}" for test in needed_patches.TESTS.values()}
    missing -= {item.nodeid for item in request.session.items}
    if missing:
        files = sorted({test.partition("::")[0] for test in missing})
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--collect-only", "-q", *files]
        listed = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
        assert listed.returncode == 0, listed.stdout
        missing -= set(listed.stdout.splitlines())
    assert missing == set()


SAMPLES = """
import time, pytest
from tpu_dist import _patches

def test_wants_exit():
    assert "skipped" not in _patches.status()["sys.exit"]

def test_skips():
    pytest.skip()

def test_lacks_a_fixture(absent): ...

def test_hangs():
    time.sleep(600)
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Gives the exit code and the output of a run on a table of sample tests."""
    (tmp_path / "test_samples.py").write_text(SAMPLES)
    (tmp_path / "test_broken.py").write_text("import absent")
    monkeypatch.setenv("PYTHONPATH", str(SITE))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(tests, *arguments):
        code = needed_patches.main([*arguments, "--logs", str(tmp_path)], tests, tmp_path)
        return code, capsys.readouterr().out

    return run


def test_a_patch_can_go_if_its_test_passes_without_it(check):
    tests = dict.fromkeys(["sys.exit", "dist.Work"], "test_samples.py::test_wants_exit")
    code, output = check(tests)
    assert code == 1 and "can go: dist.Work" in output and "Needed: 1 of 2" in output, output
    code, output = check(tests, "^sys")
    assert code == 0 and "Needed: 1 of 1" in output, output


@pytest.mark.parametrize(
    ("test", "seconds", "why"),
    [
        ("test_broken.py::test_any", 60, "did not run"),
        ("test_samples.py::test_absent", 60, "did not run"),
        ("test_samples.py::test_skips", 60, "was skipped"),
        ("test_samples.py::test_lacks_a_fixture", 60, "does not exist"),
        ("test_samples.py::test_hangs", 1, "did not end within 1 s"),
    ],
)
def test_a_test_that_does_not_run_to_its_end_shows_no_need(check, test, seconds, why):
    code, output = check({"sys.exit": test}, f"--deadline={seconds}")
    assert code == 1 and "unknown: sys.exit" in output and why in output, output
