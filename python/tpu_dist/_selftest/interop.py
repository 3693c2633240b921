"""What programs that were written for the core's own group expect of ours."""

import torch
import torch.distributed as dist
from torch_tpu._internal.device_utils import annotations

from tpu_dist import _core
from tpu_dist._core import seams
from tpu_dist._selftest.cases import difference, values
from tpu_dist._selftest.context import Context


def _everyones(context: Context, label: str, *shape: int) -> torch.Tensor:
    ranks = range(context.size)
    return torch.stack([values(label, rank, shape, torch.float32, context.size) for rank in ranks]).float()


def _compare(context: Context, label: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    text = difference(got.cpu(), expected)
    context.findings.add(text and f"{label}: {text}")


def _transposed(values: torch.Tensor, tiles: list[list[int]]) -> torch.Tensor:
    with annotations.LayoutContext(annotations.TpuLayout(minor_to_major=[0, 1], tiles=tiles)):
        return values.to("tpu")


def layouts(context: Context) -> None:
    """Transposed, this shape takes as many bytes, which is all that PJRT checks."""
    everyones = _everyones(context, "layouts", 128, 256)
    try:
        tensor = _transposed(everyones[context.rank], tiles=[[8, 128]])
    except NotImplementedError:
        tensor = _transposed(everyones[context.rank], tiles=[])
    whole = torch.zeros(context.size * 128, 256).to("tpu")
    try:
        dist.all_gather_single(whole, tensor)
        dist.all_reduce(tensor)
    except (ValueError, dist.DistBackendError) as error:
        if "layout" not in str(error):
            raise
        context.findings.observe(outcome=f"refused: {error}")
        return
    context.findings.observe(outcome="accepted")
    _compare(context, "all_gather", whole, everyones.flatten(0, 1))
    _compare(context, "all_reduce", tensor, everyones.sum(0))


def core_ops(context: Context) -> None:
    findings, me, size = context.findings, context.rank, context.size
    assert dist.group.WORLD is not None
    name, everyones = dist.group.WORLD.group_name, _everyones(context, "core ops", 2 * size, 3)
    with findings.catching("_all_gather_dim"):
        got = torch.ops.tpu._all_gather_dim(everyones[me].to("tpu"), 1, size, name)
        _compare(context, "_all_gather_dim", got, torch.cat(list(everyones), 1))
    with findings.catching("_reduce_scatter_dim"):
        wide = _everyones(context, "wide", 2, 3 * size)
        got = torch.ops.tpu._reduce_scatter_dim(wide[me].to("tpu"), "sum", 1, size, name)
        _compare(context, "_reduce_scatter_dim", got, wide.sum(0).split(3, 1)[me])
    with findings.catching("_ragged_all_to_all"):
        # Each pair of ranks has room for two rows. It sends one or both, and the rest of the output stays.
        rows = [[(sender + receiver) % 2 + 1 for receiver in range(size)] for sender in range(size)]
        blank = torch.full_like(everyones[me], -1)
        expected = blank.clone()
        for sender in range(size):
            count = rows[sender][me]
            expected[2 * sender : 2 * sender + count] = everyones[sender][2 * me : 2 * me + count]
        tables = [list(range(0, 2 * size, 2)), rows[me], [2 * me] * size, [sent[me] for sent in rows]]
        operands = [everyones[me], blank, *(torch.tensor(table, dtype=torch.int32) for table in tables)]
        got = torch.ops.tpu._ragged_all_to_all(*(operand.to("tpu") for operand in operands), name)
        _compare(context, "_ragged_all_to_all", got, expected)


def assignment(context: Context) -> None:
    """Pallas meshes name their peers by it."""
    ids = [device["id"] for device in _core.all_devices()]
    odd = list(range(context.size))[1::2] or [0]
    groups = [(None, ids), (dist.new_group(odd), [ids[rank] for rank in odd])]
    for group, expected in groups[: 1 + (context.rank in odd)]:
        got = seams.device_mesh.get_device_assignment(group)
        context.findings.require(got == expected, f"the assignment is {got}, and the devices are {expected}")
