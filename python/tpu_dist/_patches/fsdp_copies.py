"""The copies around FSDP2's collectives, whose modules would otherwise have operations for each rank.

FSDP2 sees a collective's buffer as a matrix with a row for each rank. The core splits such a matrix row by
row. And for a parameter that is sharded along a later dimension, FSDP2 itself cuts out each rank's chunk and
joins the chunks again, which is one transposition.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpu_dist._patches import kernels


def _fits(target: Tensor, source: Tensor) -> bool:
    return (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device)


def _copy_each(targets: list[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    torch._foreach_copy_(targets, list(sources))
    return targets


def split_by_slices() -> None:
    @kernels.override("split_with_sizes_copy.out")
    def split(cores: Any, whole: Tensor, sizes: list[int], dim: int = 0, *, out: list[Tensor]) -> None:
        if len(out) != len(sizes):
            raise RuntimeError(f"split_with_sizes_copy got {len(sizes)} sizes and {len(out)} outputs")
        parts = whole.split_with_sizes(sizes, dim)
        if out and all(map(_fits, out, parts)):
            kernels.in_one_launch(_copy_each, out, parts)
        else:
            # It resizes the outputs, or says what is wrong with them.
            cores(whole, sizes, dim, out=out)


class _Chunks(Sequence[Tensor]):
    """Equal chunks of a tensor, as one view of it."""

    def __init__(self, whole: Tensor, count: int, dim: int) -> None:
        dim %= whole.dim()
        self.stacked = torch.unflatten(whole, dim, (count, whole.size(dim) // count)).movedim(dim, 0)

    def __len__(self) -> int:
        return len(self.stacked)

    def __getitem__(self, index: Any) -> Any:
        return self.stacked[index]

    def joined(self, dim: int, out: Tensor | None) -> Tensor:
        dim %= self.stacked.dim() - 1
        moved = self.stacked.movedim(0, dim)
        shape = (*moved.shape[:dim], len(self) * moved.size(dim + 1), *moved.shape[dim + 2 :])
        if out is None:
            return moved.clone(memory_format=torch.contiguous_format).view(shape)
        (out if out.shape == shape else out.resize_(shape)).view(moved.shape).copy_(moved)
        return out


class _Torch:
    """`torch`, as one module of FSDP2's sees it. Its own functions are private, and change too often."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def chunk(whole: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
        if whole.device.type == "tpu" and whole.numel() and whole.size(dim) % chunks == 0:
            return _Chunks(whole, chunks, dim)
        return torch.chunk(whole, chunks, dim)

    @staticmethod
    def cat(tensors: Any, dim: int = 0, *, out: Tensor | None = None) -> Tensor:
        return tensors.joined(dim, out) if isinstance(tensors, _Chunks) else torch.cat(tensors, dim, out=out)


def transpose_chunks(name: str) -> None:
    module: Any = sys.modules[name]
    module.torch = _Torch()
