"""Each form that is meant to be quicker on the links, checked and timed beside the plain one."""

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _bench, _core
from tpu_dist._core import offload
from tpu_dist._selftest import cases
from tpu_dist._selftest.context import Context

PLAIN = {"TPU_DIST_FORMS": "plain"}
NEW = {"TPU_DIST_FORMS": "ordered"}
"""So that id order is timed on every slice."""
OFFLOADED = PLAIN | {"TPU_DIST_SPARSECORE": "1"}
TILE = 2048
"""The elements of a tile of bf16."""
SENDERS = 8
"""So many ranks add to each element, which keeps a sum exact in bf16 on any slice."""


@dataclasses.dataclass(frozen=True)
class Form:
    name: str
    variables: dict[str, str]
    op: str
    dtype: torch.dtype
    in_id_order: bool = False
    """The group's ranks are in the order of their devices' ids, so that no block has to be put back."""
    short_by: int = 0
    """How many elements each block lacks of whole tiles."""


FORMS = [
    Form("tiles", NEW, "reduce_scatter", torch.float32, in_id_order=True),
    Form("padded tiles", NEW, "reduce_scatter", torch.bfloat16, in_id_order=True, short_by=3),
    Form("tiles and id order", NEW, "reduce_scatter", torch.float32),
    Form("id order", NEW, "all_gather", torch.float32),
    Form("no bitcasts", NEW, "all_gather", torch.bfloat16, in_id_order=True),
    *(
        Form(f"SparseCore {op}", OFFLOADED, op, torch.bfloat16)
        for op in ("all_reduce", "all_gather", "reduce_scatter")
    ),
]


def _gather(form: Form, block: int, group: Any) -> tuple[_bench.Step, torch.Tensor, torch.Tensor]:
    """Random bits, which hold NaN payloads and subnormals, and a -0.0 in each block."""
    generator, size = torch.Generator().manual_seed(block), group.size()
    shape = size, block * form.dtype.itemsize
    everyones = torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(form.dtype)
    everyones[:, 0] = -0.0
    # What the copies to and from the device do is not a collective's fault.
    expected = everyones.flatten().to("tpu").cpu()
    own, output = everyones[group.rank()].clone().to("tpu"), torch.zeros_like(expected).to("tpu")
    return functools.partial(dist.all_gather_single, output, own, group=group), output, expected


def _reduce(form: Form, block: int, group: Any) -> tuple[_bench.Step, torch.Tensor, torch.Tensor]:
    rank, size = group.rank(), group.size()
    places = torch.arange(size * block, dtype=torch.int32)
    pattern = ((places + places // block) % 29 + 1).to(form.dtype)
    own = (pattern * ((places + rank) % size < SENDERS)).to("tpu")
    total = pattern * min(size, SENDERS)
    if form.op == "all_reduce":
        return functools.partial(dist.all_reduce, own, group=group), own, total
    output = torch.zeros(block, dtype=form.dtype).to("tpu")
    step = functools.partial(dist.reduce_scatter_single, output, own, group=group)
    return step, output, total.view(size, block)[rank]


def beside_the_plain(context: Context) -> None:
    # Times on the virtual slice say nothing about a TPU, so few are taken there.
    least, seconds = (2 << 20, 0.02) if context.settings.plan["virtual"] else (64 << 20, 0.3)
    ids = [device["id"] for device in _core.all_devices()]
    rows: dict[str, dict[str, Any]] = {}
    for variables in (PLAIN, NEW, OFFLOADED):
        label = "plain" if variables is PLAIN else "form"
        with context.world_with(**variables):
            by_id = dist.new_group(
                sorted(range(context.size), key=ids.__getitem__), context.timeout, sort_ranks=False
            )
            for form in FORMS:
                if variables not in (PLAIN, form.variables):
                    continue
                tiles = max(least // form.dtype.itemsize // context.size // TILE, 1)
                block, group = tiles * TILE - form.short_by, by_id if form.in_id_order else dist.group.WORLD
                step, output, expected = (_gather if form.op == "all_gather" else _reduce)(form, block, group)
                step()
                text = cases.difference(output.cpu().view(torch.int16), expected.view(torch.int16))
                context.findings.add(text and f"the bits of {form.name} ({label}): {text}")
                size = block * context.size * form.dtype.itemsize
                row = rows.setdefault(form.name, {"op": form.op, "bytes": size, "seconds": {}})
                row["seconds"] |= _bench.compare({label: step}, seconds, "tpu")
                row["compiler_options"] = offload.switches
        if context.rank == 0:
            context.findings.observe(**rows)
