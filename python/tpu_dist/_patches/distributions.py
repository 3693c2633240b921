"""Random operators on types of under 32 bits.

The core draws as many bits as the type has. So bf16 has 128 uniform values, no normal one beyond 2.9, and no
odds below 1 in 128. And one call repeats half of the numbers of the call before it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tpu_dist._core import seams
from tpu_dist._patches import kernels

_OF_TENSORS = ("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.element_size() < 4


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor) and tensor.is_floating_point() else tensor


def _drawn(cores: Any, like: Tensor, *args: Any, **kwargs: Any) -> Any:
    wide = like.new_empty(like.shape, dtype=torch.float32)
    return cores(wide, *tree_map_only(Tensor, _widened, args), **kwargs)


def _is_narrow_float(tensor: Tensor) -> bool:
    return _is_narrow(tensor) and tensor.is_floating_point()


@functools.lru_cache(maxsize=256)
def _last_below(start: float, end: float, dtype: torch.dtype) -> float:
    first, last = torch.tensor([start, end], dtype=dtype, device="cpu")
    return torch.nextafter(last, first).item()


def _whole_numbers(dtype: torch.dtype) -> int:
    """How many of them, from 0, `random_` chooses among."""
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1


def _normal_of_tensors(
    _cores: Any, mean: Any, std: Any = 1.0, *, out: Tensor | None = None, **kwargs: Any
) -> Any:
    """The core's waits for the device to check `std`, so it cannot be called under the GIL."""
    is_compiling = seams.modes._get_eager_mode() == seams.modes.INTERNAL_COMPILE_FX_GRAPH
    if (not is_compiling and not (std >= 0).all()) if torch.is_tensor(std) else std < 0:
        raise RuntimeError("normal expects all elements of std >= 0.0")
    tensors = [each for each in (mean, std) if torch.is_tensor(each)]
    noise = _widened(tensors[0]).new_empty(torch.broadcast_shapes(*(each.shape for each in tensors)))
    result = noise.normal_(**kwargs) * std + mean
    return result.to(tensors[0].dtype) if out is None else kernels.into(out, result)


def _dropped_widely(cores: Any, values: Tensor, odds: float) -> tuple[Tensor, Tensor]:
    result, kept = cores(values.float(), odds, True)
    return result.to(values.dtype), kept


def mend_exponential() -> None:
    """Samplers divide by these, so none may be zero."""

    @kernels.override("exponential_")
    def exponential(cores: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not tensor.is_floating_point():
            return cores(tensor, *args, **kwargs)
        wide = (
            _drawn(cores, tensor, *args, **kwargs) if _is_narrow(tensor) else cores(tensor, *args, **kwargs)
        )
        return tensor.copy_(wide.clamp_min(torch.finfo(tensor.dtype).tiny))


def widen_draws() -> None:
    @kernels.override("uniform_")
    def uniform(cores: Any, tensor: Tensor, start: float = 0, end: float = 1, **kwargs: Any) -> Any:
        if not _is_narrow_float(tensor):
            return cores(tensor, start, end, **kwargs)
        # Rounding must not reach the end.
        wide = _drawn(cores, tensor, start, end, **kwargs)
        return tensor.copy_(wide.clamp_max(_last_below(start, end, tensor.dtype)))

    @kernels.override("normal_")
    def normal(cores: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_narrow_float(tensor):
            return cores(tensor, *args, **kwargs)
        return tensor.copy_(_drawn(cores, tensor, *args, **kwargs))

    @kernels.override("bernoulli_.float", "bernoulli_.Tensor")
    def bernoulli(cores: Any, tensor: Tensor, *odds: Any, **kwargs: Any) -> Any:
        if not _is_narrow(tensor):
            return cores(tensor, *tree_map_only(Tensor, _widened, odds), **kwargs)
        return tensor.copy_(_drawn(cores, tensor, *odds, **kwargs))

    @kernels.override("bernoulli.out")
    def bernoulli_into(_cores: Any, odds: Tensor, *, out: Tensor, **kwargs: Any) -> Any:
        return (out if out.shape == odds.shape else out.resize_(odds.shape)).bernoulli_(odds, **kwargs)

    kernels.override(*_OF_TENSORS, *(f"{name}_out" for name in _OF_TENSORS))(_normal_of_tensors)

    @kernels.override("random_", "random_.to", "random_.from")
    def random(cores: Any, tensor: Tensor, *bounds: Any, **kwargs: Any) -> Any:
        if not _is_narrow(tensor):
            return cores(tensor, *bounds, **kwargs)
        start, end = (0, None) if not bounds else (0, *bounds)[-2:]
        end = _whole_numbers(tensor.dtype) if end is None else end
        # The CPU's check that the type holds the bounds.
        torch.empty(1, dtype=tensor.dtype, device="cpu").random_(start, end, generator=torch.Generator("cpu"))
        wide = tensor.new_empty(tensor.shape, dtype=torch.int64)
        return tensor.copy_(wide.random_(start, end, **kwargs))

    @kernels.override("native_dropout")
    def dropout(cores: Any, values: Tensor, odds: float, is_training: bool | None) -> Any:
        if not _is_narrow_float(values) or is_training is False or not 0 < odds < 1:
            return cores(values, odds, is_training)
        return kernels.in_one_launch(_dropped_widely, cores, values, odds)

    @kernels.override("lstm.input", "gru.input")
    def recurrent(cores: Any, values: Tensor, *args: Any) -> Any:
        odds, is_training = args[4:6]
        if not (_is_narrow_float(values) and odds and is_training):
            return cores(values, *args)
        results = cores(*tree_map_only(Tensor, _widened, (values, *args)))
        return tuple(each.to(values.dtype) for each in results)
