"""The programs of docs/core-faults.md pass with their patches, and fail without."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tpu_dist import _patches

PAGE = (Path(__file__).parent.parent / "docs" / "core-faults.md").read_text()
START = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
PROGRAMS = dict(re.findall(r"^### (.*?)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
FAILED = 3


def run(target, is_patched):
    from tpu_dist import _autoload

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"cache-{is_patched}")
    if not is_patched:
        _patches.leave_out(target)
    _autoload.activate()
    variables = {}
    exec(START, variables)
    try:
        exec(PROGRAMS[target], variables)
    except (AssertionError, RuntimeError) as error:
        print(f"{target}, {is_patched=}: {error!r}", file=sys.stderr, flush=True)
        os._exit(FAILED)


def exit_code(*args):
    """Each is forked before the core is loaded, which saves importing torch again."""
    child = multiprocessing.get_context("fork").Process(target=run, args=args)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    variables = {"TPU_DIST_VIRTUAL": "v5e:1x1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    job = subprocess.run(
        [sys.executable, __file__], env=os.environ | variables, cwd=folder, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr[-4000:]
    return json.loads(job.stdout), job.stderr


def name_of(target):
    return re.sub(r"\W+", "_", target)


@pytest.mark.parametrize("target", PROGRAMS, ids=name_of)
def test_a_program_passes(outcomes, target):
    codes, log = outcomes
    assert codes[target][0] == 0, log[-4000:]


@pytest.mark.parametrize("target", PROGRAMS, ids=name_of)
def test_it_fails_without_its_patch(outcomes, target):
    assert target in {patch.target for patch in _patches.TABLE}
    # An error, an abort or a segmentation fault.
    assert outcomes[0][target][1] in (FAILED, -6, -11), "torch-tpu may no longer need this patch"


if __name__ == "__main__":
    import torch._dynamo
    import torch.distributed.tensor
    import torch.utils.checkpoint  # noqa: F401

    targets = [target for target in PROGRAMS if target == os.environ.get("TEST_WITHOUT_PATCH")] or PROGRAMS
    print(json.dumps({target: [exit_code(target, True), exit_code(target, False)] for target in targets}))
