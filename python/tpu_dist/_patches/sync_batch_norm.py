"""`SyncBatchNorm`'s operators, which torch has only for GPUs. Statistics are in float32 at least."""

from torch import Tensor

from tpu_dist._patches import kernels
from tpu_dist._patches.kernels import widened


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _by_channel(vector: Tensor, values: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (values.dim() - 2))


def _stats(values: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean = widened(values).mean(_all_but_channels(values))
    variance = (values - _by_channel(mean, values)).square().mean(_all_but_channels(values))
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    _values: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`means`, `inverse_stds` and `counts` have a row for each rank."""
    counts = widened(counts).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = (inverse_stds.square().reciprocal() - eps).clamp_min(0)
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.copy_(widened(running) * (1 - momentum) + latest * momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalize(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, _eps: float
) -> Tensor:
    factor = inverse_std if weight is None else inverse_std * weight
    scaled = (values - _by_channel(mean, values)) * _by_channel(factor, values)
    return (scaled if bias is None else scaled + _by_channel(bias, values)).to(values.dtype)


def _backward_sums(
    gradient: Tensor, values: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *_wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plain = widened(gradient).sum(_all_but_channels(values))
    centered = (gradient * (values - _by_channel(mean, values))).sum(_all_but_channels(values))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centered, (centered * inverse_std).to(dtype), plain.to(dtype, copy=True)


def _backward(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centered_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum().to(mean.dtype)
    slope = _by_channel(centered_sum / total * inverse_std.square(), values)
    residual = (
        gradient - _by_channel(plain_sum / total, values) - (values - _by_channel(mean, values)) * slope
    )
    factor = inverse_std if weight is None else inverse_std * weight
    return (residual * _by_channel(factor, values)).to(values.dtype)


def supply() -> str | None:
    return kernels.supply(
        {
            "batch_norm_stats": _stats,
            "batch_norm_gather_stats_with_counts": _gather_stats,
            "batch_norm_elemt": _normalize,
            "batch_norm_backward_reduce": _backward_sums,
            "batch_norm_backward_elemt": _backward,
        }
    )
