"""Our collectives beside those of the core's own group, in the same processes."""

import torch
import torch.distributed as dist

from tpu_dist import _bench
from tpu_dist._selftest.context import Context
from tpu_dist.cli._operations import OPERATIONS


def beside_the_core(context: Context) -> None:
    # Times on the virtual slice say nothing about a TPU, so few are taken there.
    sizes, seconds = ([4 << 10], 0.02) if context.settings.plan["virtual"] else ([8, 1 << 20, 64 << 20], 0.3)
    groups = {"tpu_dist": None, "torch-tpu": dist.new_group(backend="tpu", timeout=context.timeout)}
    for op in OPERATIONS:
        for size in sizes:
            row = _bench.measure(_bench.Problem(op, size, torch.float32, "tpu"), groups, seconds)
            context.findings.require("tpu_dist" not in row["wrong"], f"{op} of {row['bytes']} bytes is wrong")
            if context.rank == 0:
                context.findings.observe(**{f"{op} {size}": {"op": op, **row}})
