"""An all-to-all whose counts stay on the device."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from tpu_dist import _compat
from tpu_dist._errors import ArgumentError


def _starts(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0, dtype=counts.dtype) - counts


def _fit(counts: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each of these consecutive slices begins, and how much of it lies within `rows`."""
    starts = _starts(counts).clamp(max=rows)
    return starts, torch.minimum(counts, rows - starts)


def ragged_all_to_all(
    tensor: torch.Tensor,
    counts: torch.Tensor,
    capacity: int,
    group: Any = None,
    *,
    may_drop: bool = False,
    slots: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sends consecutive slices of `tensor`'s rows to the members of `group`. `counts` stays on the device.

    `counts` holds the rows in each slice: the same number of slices for every member, such as one for each of
    its experts, member by member. The result is `capacity` rows and the counts of their slices, sender by
    sender. Zeros follow the last slice.

    More than `capacity` rows fail the group once the device has counted them. With `may_drop` the last are
    dropped instead, which the counts that come back show. `group` is a process group or a mesh of one
    dimension.

    `slots` gives each arriving slice a place of so many rows, whose rest is zeros. So a call with the result,
    `len(tensor)` and `slots=counts` sends every row that was kept back to its place.
    """
    name, size = _compat.name_and_size(dist.group.WORLD if group is None else group)
    if tensor.device.type != "tpu" or counts.device.type != "tpu":
        raise ArgumentError("ragged_all_to_all takes tpu tensors; on the CPU, use all_to_all_single")
    if counts.dim() != 1 or counts.is_floating_point() or not counts.numel() or counts.numel() % size:
        raise ArgumentError(
            f"ragged_all_to_all: counts must be a vector of integers, as many for each of {size} ranks"
        )
    if slots is not None and (slots.shape != counts.shape or slots.is_floating_point()):
        raise ArgumentError("ragged_all_to_all: slots must be a vector of integers, as long as counts")
    if not tensor.dim() or capacity < 0:
        raise ArgumentError(
            "ragged_all_to_all: the tensor needs a dimension of rows, and the capacity cannot be negative"
        )

    def swap(table: torch.Tensor) -> torch.Tensor:
        swapped: torch.Tensor = funcol.wait_tensor(
            torch.ops._c10d_functional.all_to_all_single(table, even, even, name)
        )
        return swapped

    even, rows, counts = [counts.numel() // size] * size, tensor.size(0), counts.to(torch.int32)
    # Bad counts are reported like too many rows, and never reach the device's transfer.
    starts, offered = _fit(counts.clamp(min=0), rows)
    arriving = swap(offered)
    landings, room = _fit(arriving if slots is None else slots.to(torch.int32).clamp(min=0), capacity)
    kept = torch.minimum(arriving, room)
    sums = [each.sum(dtype=torch.int32) for each in (arriving, kept, counts)]
    totals = torch.stack([*sums, counts.min(), counts.new_full((), rows)])
    kept = torch.ops.tpu_dist.check_counts(kept, totals, may_drop, name)
    targets, sends = swap(torch.stack([landings, kept], 1)).unbind(1)
    zeros = tensor.new_zeros(capacity, *tensor.shape[1:])
    return torch.ops.tpu._ragged_all_to_all(tensor, zeros, starts, sends, targets, kept, name), kept
