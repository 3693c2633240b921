"""Writes through tensors of indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpu_dist._patches import kernels


def _indexed_dimensions(indices: Sequence[Tensor | None]) -> list[int]:
    found, place = list[int](), 0
    for index in indices:
        width = index.dim() if index is not None and index.dtype in (torch.bool, torch.uint8) else 1
        found += [] if index is None else range(place, place + width)
        place += width
    return found


def mend_separated_indices() -> None:
    """For `x[i, :, j] = y`, the core returns `x` with its dimensions in another order. The gradient of
    `x[i, :, j]` is such a write."""
    operator = torch.ops.aten._index_put_impl_.default
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

    def put(keys: Any, target: Tensor, indices: list[Tensor | None], *rest: Any) -> Tensor:
        view = target
        dimensions = _indexed_dimensions(indices) if target.device.type == "tpu" else []
        if dimensions and dimensions[-1] - dimensions[0] >= len(dimensions):
            view = target.movedim(dimensions, list(range(len(dimensions))))
            indices = [index for index in indices if index is not None]
        operator.redispatch(keys & below, view, indices, *rest)
        return target

    # Above the core's kernel, not in its place: with a mask it waits for the device, and must not hold
    # the GIL.
    kernels.library.impl(operator, put, "BackendSelect", with_keyset=True)


def mend_index_reduce() -> None:
    """The core aborts unless the tensor has one dimension."""

    @kernels.override("index_reduce.out")
    def reduce(
        _cores: Any,
        target: Tensor,
        dim: int,
        index: Tensor,
        source: Tensor,
        kind: str,
        *,
        out: Tensor,
        **options: Any,
    ) -> Any:
        along = [-1 if each == dim % source.dim() else 1 for each in range(source.dim())]
        spread = index.long().view(along).expand_as(source)
        return kernels.into(out, target.scatter_reduce(dim, spread, source, kind, **options))
