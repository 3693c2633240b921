"""Python runs this as each process of a test starts."""

import gc
import os

# At the default of 700, a sixth of the time to import torch goes to collections that find nothing.
gc.set_threshold(100_000)

if target := os.environ.get("TEST_WITHOUT_PATCH"):
    from tpu_dist import _patches

    _patches.leave_out(target)
