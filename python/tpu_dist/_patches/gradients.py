"""Gradients that the core drops or gets wrong."""

import warnings
from typing import Any

import torch
from torch import Tensor

from tpu_dist._patches import kernels

_aten = torch.ops.aten
_REFLECTION = 2


def _differentiate_through_parts(operator: Any, has_eager_derivative: bool) -> None:
    def kernel(keys: Any, *args: Any) -> Any:
        is_lost = not has_eager_derivative or keys.has(torch.DispatchKey.Python)
        is_wanted = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        if (is_lost and is_wanted) or torch.autograd.forward_ad._current_level >= 0:
            return operator.decompose(*args)
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)

    kernels.library.impl(operator, kernel, "AutogradPrivateUse1", with_keyset=True)


def restore_derivatives() -> None:
    """torch derives these through their parts. The core replaces them whole, with no derivative."""
    for operator in (_aten.avg_pool1d.default, _aten.embedding_backward.default):
        _differentiate_through_parts(operator, has_eager_derivative=False)


def restore_recurrent_derivatives() -> None:
    """The core's kernel records its own derivative, which a tracer or another dispatch mode never sees."""
    for operator in (_aten.lstm.input, _aten.gru.input):
        _differentiate_through_parts(operator, has_eager_derivative=True)


def mend_grids() -> None:
    """The core gives a grid zeros unless the image needs a gradient too. And a point beyond the edge moves
    the other way in the mirror, a sign that the core leaves out."""

    @kernels.override("grid_sampler_2d_backward", "grid_sampler_3d_backward")
    def backward(cores: Any, gradient: Tensor, image: Tensor, grid: Tensor, *options: Any) -> Any:
        mode, padding, aligns_corners, _wanted = options
        options = mode, padding, aligns_corners, [True, True]
        if padding != _REFLECTION:
            return cores(gradient, image, grid, *options)
        turns = ((grid + 1) / 2).floor()
        sign = 1 - 2 * turns.remainder(2)
        of_image, of_grid = cores(gradient, image, (grid - 2 * turns) * sign, *options)
        return of_image, of_grid * sign


def sum_biases_widely() -> None:
    """The core adds a convolution's bias gradient up in the tensor's type, where 256 + 1 is 256."""

    @kernels.override("convolution_backward")
    def backward(cores: Any, gradient: Tensor, *args: Any) -> Any:
        *rest, (of_input, of_weight, of_bias) = args
        if not of_bias or gradient.element_size() >= 4:
            return cores(gradient, *args)
        others = (
            cores(gradient, *rest, [of_input, of_weight, False]) if of_input or of_weight else (None, None)
        )
        return *others[:2], gradient.sum([0, *range(2, gradient.dim())])


def mend_lone_distances() -> None:
    """One point has no distances, and the core leaves its gradient unwritten."""

    @kernels.override("_pdist_backward")
    def backward(cores: Any, gradient: Tensor, points: Tensor, *rest: Any) -> Any:
        return cores(gradient, points, *rest) if gradient.numel() else torch.zeros_like(points)


def ignore_own_reads_of_grad() -> None:
    """The path is that of the core's build, so a program's own read of such a `.grad` still warns."""
    warnings.filterwarnings(
        "ignore", r"The \.grad attribute .* \(Triggered internally at \S*torch_tpu_pypi", UserWarning
    )


def mend_cropping_pads() -> None:
    """Negative padding crops. The core's backward pass aborts on it."""
    names = [f"replication_pad{rank}d_backward.grad_input" for rank in (1, 2, 3)]

    @kernels.override(*names, "replication_pad2d_backward", "replication_pad3d_backward")
    def backward(cores: Any, gradient: Tensor, values: Tensor, padding: list[int], **out: Tensor) -> Any:
        if min(padding) >= 0:
            return cores(gradient, values, padding, **out)
        result = gradient
        for dim, before in enumerate(padding[::2], 1):
            length = values.size(-dim)
            sources = (torch.arange(result.size(-dim), device=result.device) - before).clamp(0, length - 1)
            shape = [*result.shape[:-dim], length, *values.shape[values.dim() - dim + 1 :]]
            result = result.new_zeros(shape).index_add(-dim, sources, result)
        return kernels.into(out["grad_input"], result) if out else result
