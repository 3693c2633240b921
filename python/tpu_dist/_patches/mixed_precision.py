"""`GradScaler`, and products that accumulate in a wider type."""

from typing import Any

import torch

from tpu_dist._patches import kernels
from tpu_dist._patches.kernels import widened


def _unscale(gradients: list[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    if gradients:
        are_finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
        found_inf.masked_fill_(~are_finite, 1.0)
    for gradient in gradients:
        gradient.copy_(widened(gradient) * inverse_scale.reshape(()))


def _update_scale(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    found_inf: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> torch.Tensor:
    failed, is_due, grown = (
        (found_inf != 0).reshape(()),
        (good_steps + 1 == interval).reshape(()),
        scale * growth,
    )
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    good_steps.copy_(torch.where(failed | is_due, 0, good_steps + 1))
    return scale.copy_(torch.where(failed, scale * backoff, kept))


def supply_gradient_scaling() -> str | None:
    return kernels.supply(
        {"_amp_foreach_non_finite_check_and_unscale_": _unscale, "_amp_update_scale_": _update_scale}
    )


def mend_mixed_addmm() -> None:
    """The core's `mm` with `out_dtype` is sound, so the sum is made apart from it."""

    def addmm(
        base: torch.Tensor,
        left: torch.Tensor,
        right: torch.Tensor,
        dtype: Any,
        *,
        beta: Any = 1,
        alpha: Any = 1,
    ) -> torch.Tensor:
        product = torch.mm(left, right, out_dtype=dtype)
        product = product if alpha == 1 else product * alpha
        # With beta=0, a NaN in the base must not spread.
        return product if beta == 0 else torch.add(product, base.to(dtype).expand_as(product), alpha=beta)

    def addmm_into(*args: Any, out: torch.Tensor, **factors: Any) -> torch.Tensor:
        return kernels.into(out, addmm(*args, **factors))

    kernels.library.impl("addmm.dtype", addmm, "PrivateUse1", allow_override=True)
    kernels.library.impl("addmm.dtype_out", addmm_into, "PrivateUse1", allow_override=True)
