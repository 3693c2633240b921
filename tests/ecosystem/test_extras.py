import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("extra", "package"), [("ray", "ray"), ("titan", "torchtitan"), ("torchft", "torchft")]
)
def test_a_missing_extra_says_what_to_install(extra, package):
    program = f"import sys; sys.modules[{package!r}] = None; import tpu_dist.{extra}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert f'pip install "tpu-dist[{extra}]"' in result.stderr.splitlines()[-1]
