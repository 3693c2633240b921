"""A tensor's memory, and its bits."""

from collections.abc import Sequence

import torch

from tpu_dist._native import is_whole

SAME_BITS = {1: torch.uint8, 2: torch.int16}


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last, if it has any."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Small floats as integers, since a compiler may widen a float to move it, and so change a NaN."""
    small = tensor.is_floating_point() and tensor.element_size() in SAME_BITS
    return tensor.view(SAME_BITS[tensor.element_size()]) if small else tensor


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """As a module's parameter. The core hands a module the whole span of a view, not its elements."""
    tensor = tensor.data
    if is_whole(tensor):
        return tensor
    return torch.cat([_bits(tensor).reshape(-1)]).view(tensor.shape).view(tensor.dtype)


def fresh_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in a new buffer on the device, in the default layout. `clone` would share the buffer."""
    copy: torch.Tensor = torch.ops.tpu._optimization_barrier([_bits(tensor.data)])[0]
    return copy.view(tensor.dtype)
