import os

import pytest
from pool import Pool

# Importing torch loads libtpu, which would otherwise ask a cloud metadata server where it is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def _pool(*args, **options):
    pool = Pool(*args, **options)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def ranks():
    """Four ranks on a virtual slice. They take CPU tensors too."""
    yield from _pool(4, "--virtual", "v5e:2x2")


@pytest.fixture(scope="session")
def two_slices():
    """Two virtual slices of two devices, with TCP between them."""
    yield from _pool(4, "--virtual", "v5p:1x2x1", "--slices", "2")


@pytest.fixture(params=["cpu", "tpu"])
def device(request):
    return request.param
