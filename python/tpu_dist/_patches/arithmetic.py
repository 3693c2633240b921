"""Operators whose results the core gets wrong for some arguments."""

from typing import Any

import torch
from torch import Tensor

from tpu_dist._patches import kernels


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
