"""Operators whose results the core gets wrong for some arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tpu_dist._patches import kernels

_NARROW = (torch.bfloat16, torch.float16)


def mend_elu() -> None:
    """The core scales positive inputs too. CELU is an ELU with such a scale."""

    @kernels.override("elu.out")
    def elu(
        cores: Any, values: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1, *, out: Tensor
    ) -> Any:
        if input_scale == 1:
            return cores(values, alpha, scale, out=out)
        wide = kernels.widened(values)
        return kernels.into(out, torch.where(wide > 0, wide, (wide * input_scale).expm1() * alpha) * scale)


def _keep_infinity(result: Tensor, values: Tensor, dims: Any, is_maximum: bool) -> None:
    if values.is_floating_point() and values.element_size() > 1 and values.numel():
        are_infinite = values.isneginf() if is_maximum else values.isposinf()
        # No dimensions means all of them.
        everywhere = are_infinite.all() if dims in (None, []) else are_infinite.all(dims)
        result.masked_fill_(everywhere.view(result.shape), -torch.inf if is_maximum else torch.inf)


def _mend_extreme(name: str, is_maximum: bool) -> None:
    @kernels.override(name, f"{name}.unary_out", f"{name}.dim_{name}", f"a{name}.out")
    def extreme(cores: Any, values: Tensor, *args: Any, **outs: Tensor) -> Any:
        results = cores(values, *args, **outs)
        _keep_infinity(
            results if torch.is_tensor(results) else results[0], values, args[0] if args else None, is_maximum
        )
        return results


def mend_extremes() -> None:
    """The core starts from the lowest finite number, so the maximum of a row that is masked with -inf is that
    number, and no element of the row."""
    _mend_extreme("max", is_maximum=True)
    _mend_extreme("min", is_maximum=False)

    @kernels.override("aminmax.out")
    def both(cores: Any, values: Tensor, **options: Any) -> Any:
        results = cores(values, **options)
        for result, is_maximum in zip(results, (False, True), strict=True):
            _keep_infinity(result, values, options.get("dim"), is_maximum)
        return results


def add_windows_widely() -> None:
    """The core adds these up in the tensor's type, and in bf16 256 + 1 is 256."""
    pools = [f"avg_pool{rank}d{form}" for rank in (2, 3) for form in (".out", "_backward.grad_input")]
    resizes = [
        f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)
    ]
    resizes += ["upsample_bilinear2d", "upsample_bicubic2d"]

    @kernels.override("avg_pool1d", *pools, *(f"{name}_backward.grad_input" for name in resizes))
    def add_up(cores: Any, values: Tensor, *args: Any, **outs: Tensor) -> Any:
        if values.dtype not in _NARROW:
            return cores(values, *args, **outs)
        wide = {name: out.new_empty(out.shape, dtype=torch.float32) for name, out in outs.items()}
        result = cores(*tree_map_only(Tensor, kernels.widened, (values, *args)), **wide)
        return kernels.into(next(iter(outs.values())), result) if outs else result.to(values.dtype)


def sum_widely() -> None:
    @kernels.override("sum.IntList_out")
    def add_up(cores: Any, values: Tensor, *args: Any, dtype: torch.dtype | None = None, out: Tensor) -> Any:
        if out.dtype not in _NARROW or values.dtype != out.dtype or dtype not in (None, out.dtype):
            return cores(values, *args, dtype=dtype, out=out)
        wide = out.new_empty(out.shape, dtype=torch.float32)
        return kernels.into(out, cores(values, *args, dtype=torch.float32, out=wide))
