"""Whether our modules go through the core's shared cache. The driver has given the job an empty one."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

from tpu_dist import _core_cache, _environment
from tpu_dist._core import seams
from tpu_dist._selftest.context import Context

WRITE_SECONDS = 5
"""The core writes an entry from a thread of its own."""


def _entries() -> set[Path]:
    return set((_core_cache.ROOT / _environment.required(_core_cache.VARIABLE)).rglob("*.bin"))


def _operand() -> torch.Tensor:
    """Of a shape that no other check uses."""
    tensor = torch.ones(7, 1021).to("tpu")
    tensor.cpu()
    return tensor


def _first_call(context: Context, tensor: torch.Tensor) -> int:
    """Reduces the tensor, and gives the number of modules that this rank compiled for that."""
    before, started = seams.device_ops._get_cache_stats(), time.monotonic()
    dist.all_reduce(tensor)
    context.findings.require(bool((tensor.cpu() == context.size).all()), "the all_reduce is wrong")
    after = seams.device_ops._get_cache_stats()
    context.findings.require(after.num_cache_reqs > before.num_cache_reqs, "torch-tpu's cache was not asked")
    if context.rank == 0:
        context.findings.observe(seconds_for_the_first_call=round(time.monotonic() - started, 4))
    context.findings.observe(compilations=(compiled := after.num_compilations - before.num_compilations))
    return int(compiled)


def cold(context: Context) -> None:
    tensor, before = _operand(), {Path()}
    # The core may still be writing the entries of earlier checks.
    deadline = time.monotonic() + WRITE_SECONDS
    while time.monotonic() < deadline and _entries() != before:
        before = _entries()
        time.sleep(0.5)
    context.meet("cold-cache/listed")
    _first_call(context, tensor)
    deadline = time.monotonic() + WRITE_SECONDS
    while not (written := _entries() - before) and time.monotonic() < deadline:
        time.sleep(0.05)
    context.findings.require(bool(written), "compiling a new module wrote nothing to the cache")


def warm(context: Context) -> None:
    context.findings.require(_first_call(context, _operand()) == 0, "the module was compiled again")
