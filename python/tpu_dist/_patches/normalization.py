"""Batch, instance and layer normalization.

The core takes a variance as the mean of the squares less the square of the mean. In float32 that loses all
digits for values such as 1000 +- 0.1, so they are centered first. bf16 cannot hold such values.
"""

from typing import Any

import torch
from torch import Tensor

from tpu_dist._patches import kernels

_aten = torch.ops.aten
_CENTERED = (torch.float32, torch.float16)


def _batch_norm(cores: Any, values: Tensor, *args: Any) -> Any:
    weight, bias, *statistics, is_training, momentum, eps = args
    if not is_training or not values.numel() or values.dim() < 2:
        return cores(values, *args)
    written = [each for each in statistics if each is not None]
    return kernels.in_one_launch(_train, cores, values, weight, bias, statistics, momentum, eps, also=written)


def _train(
    cores: Any, values: Tensor, weight: Any, bias: Any, statistics: Any, momentum: float, eps: float
) -> Any:
    running_mean, running_variance = statistics
    center = values.mean([0, *range(2, values.dim())], True) if values.dtype in _CENTERED else None
    centered = values if center is None else values - center
    result, mean, inverse_std = cores(centered, weight, bias, *statistics, True, momentum, eps)
    mean = mean if center is None else _mean(mean, center.view(-1))
    if running_mean is not None:
        _move(running_mean, mean, momentum)
    if running_variance is not None:
        count = values.numel() // values.size(1)
        unbiased = count / (count - 1) if count > 1 else torch.nan
        _move(running_variance, (inverse_std.pow(-2) - eps).clamp_min(0) * unbiased, momentum)
    return result, mean, inverse_std


def _mean(of_centered: Tensor, center: Tensor) -> Tensor:
    """A center in float16 is only near the mean."""
    return center if center.dtype == of_centered.dtype else of_centered + center


def _move(running: Tensor, latest: Tensor, momentum: float) -> None:
    # As on other devices, autograd is not told: an earlier call has saved the tensor, and does not need it.
    with torch.autograd._unsafe_preserve_version_counter(() if running.is_inference() else running):
        if running.dtype == latest.dtype:
            running.lerp_(latest, momentum)
        else:
            running.copy_(running.to(latest.dtype).lerp(latest, momentum))


def keep_running_statistics() -> None:
    kernels.override("native_batch_norm", "_native_batch_norm_legit")(_batch_norm)

    def with_no_statistics(values: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
        return _aten.native_batch_norm(values, weight, bias, None, None, *options)

    kernels.library.impl(
        "_native_batch_norm_legit.no_stats", with_no_statistics, "PrivateUse1", allow_override=True
    )

    @kernels.override("native_batch_norm.out", "_native_batch_norm_legit.out")
    def into(_cores: Any, *args: Any, out: Tensor, save_mean: Tensor, save_invstd: Tensor) -> Any:
        return tuple(map(kernels.into, (out, save_mean, save_invstd), _aten.native_batch_norm(*args)))


def _centered_layer_norm(cores: Any, values: Tensor, shape: list[int], *rest: Any) -> Any:
    center = values.mean([*range(-len(shape), 0)], True)
    result, mean, inverse_std = cores(values - center, shape, *rest)
    return result, _mean(mean, center), inverse_std


def center_layer_norm() -> None:
    @kernels.override("native_layer_norm")
    def layer_norm(cores: Any, values: Tensor, shape: list[int], *rest: Any) -> Any:
        if values.dtype not in _CENTERED or not values.numel() or not 0 < len(shape) <= values.dim():
            return cores(values, shape, *rest)
        return kernels.in_one_launch(_centered_layer_norm, cores, values, shape, *rest)
