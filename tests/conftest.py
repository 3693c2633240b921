import os
from unittest import mock

import pytest
from pool import Pool

# Importing torch loads libtpu, which would otherwise ask a cloud metadata server where it is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Only the ranks need the core.
with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
    import torch  # noqa: F401

# "cpu" where torch-tpu is not installed.
DEVICES = os.environ.get("TEST_DEVICES", "cpu,tpu").split(",")


def _pool(*args, **options):
    pool = Pool(*args, **options)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def ranks():
    """Four ranks on a virtual slice. They take CPU tensors too."""
    yield from _pool(4, *(["--virtual", "v5e:2x2"] if "tpu" in DEVICES else ["--nproc-per-node", "4"]))


@pytest.fixture(scope="session")
def two_slices():
    """Two virtual slices of two devices, with TCP between them."""
    yield from _pool(4, "--virtual", "v5p:1x2x1", "--slices", "2")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param
