"""Runs PyTorch's own `distributed_test.py` on two CPU ranks, and prints each test's outcome as JSON.

    python tests/pytorch_suite.py tpu_dist [NAME ...]

The suite is imported as if for gloo, which lets in the tests that are gated on that name. Ranks are forked.
"""

import json
import multiprocessing
import os
import sys
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
os.environ["OMP_NUM_THREADS"] = "1"

import torch._dynamo  # noqa: F401 - once here, not in every rank
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import distributed_test

backend = distributed_test.BACKEND = os.environ["BACKEND"] = sys.argv[1]
for feature in ("ddp", "subgroup", "plugin"):
    common_distributed.DistTestCases.backend_feature[feature].add(backend)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
        # It builds its CPU model only under this name. The group already exists, on the backend under test.
        distributed_test.BACKEND = "gloo"
        super()._test_accumulate_gradients_no_sync(*args, **kwargs)


def outcome(name):
    method = getattr(Suite, name)
    if getattr(method, "__unittest_skip__", False):
        return "skipped"
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    problems = [text for _, text in result.errors + result.failures]
    return problems[0][-1500:] if problems else "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    names = sys.argv[2:] or unittest.TestLoader().getTestCaseNames(Suite)
    print(json.dumps({name: outcome(name) for name in names}))
