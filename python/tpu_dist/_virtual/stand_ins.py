"""Other ways to compute the operations that the engine cannot compile in the core's form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tpu_dist._compat import by_name


def scan(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """A running sum or product in log(n) steps."""

    def run(values: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or (values.dtype if values.is_floating_point() or values.is_complex() else torch.int64)
        total = values.to(dtype).to(
            torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype, copy=True
        )
        length, step = total.size(dim) if total.dim() else 1, 1
        while step < length:
            later = combine(total.narrow(dim, step, length - step), total.narrow(dim, 0, length - step))
            total, step = torch.cat([total.narrow(dim, 0, step), later], dim), 2 * step
        return total.to(dtype)

    return run


def _members(ends: Tensor, length: int) -> Tensor:
    """For each group, which places along a dimension are its own."""
    index = torch.arange(length, dtype=ends.dtype, device=ends.device)
    return (index >= torch.constant_pad_nd(ends, (1, 0))[:-1, None]) & (index < ends[:, None])


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """A product for each group, with the other groups' rows or columns at zero."""
    dtype, left, right = left.dtype, left.float(), right.float()
    if left.dim() == right.dim() == 2:
        own = _members(ends, left.size(1))
        product = torch.where(own[:, None, :], left, 0) @ torch.where(own[:, :, None], right, 0)
    elif left.dim() == 2:
        product = torch.where(_members(ends, left.size(0))[:, :, None], left @ right, 0).sum(0)
    else:
        product = torch.where(_members(ends, right.size(1))[:, None, :], left @ right, 0).sum(0)
    return product.to(dtype)


def repeated_indices(repeats: Tensor, output_size: int) -> Tensor:
    index = torch.arange(output_size, dtype=repeats.dtype, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0, dtype=repeats.dtype), index, right=True).to(repeats.dtype)


def on_the_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's CPU kernel, on copies. It waits for the device."""
    host_args, host_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    results = operator(*host_args, **host_kwargs)
    given, copies = by_name(operator, args, kwargs), by_name(operator, host_args, host_kwargs)
    originals = {}
    for argument in operator._schema.arguments:
        if argument.is_write:
            target, copy = given[argument.name], copies[argument.name]
            originals[id(copy)] = (
                target if target.shape == copy.shape else target.resize_(copy.shape)
            ).copy_(copy)
    return tree_map_only(
        Tensor, lambda result: originals[id(result)] if id(result) in originals else result.to("tpu"), results
    )
