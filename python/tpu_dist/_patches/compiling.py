"""`torch.compile`'s options, its cache and its decompositions."""

from typing import Any

import torch

from tpu_dist import _compat, _environment, _native
from tpu_dist._core import seams
from tpu_dist._patches import kernels


def ignore_inductors_modes() -> None:
    """They choose CUDA graphs and the tuning of Triton's kernels, and change no result."""

    @_compat.wrap(seams.compile_backend.TpuBackend, "__call__")
    def compile_graph(cores: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") in ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"):
            del kwargs["mode"]
        return cores(*args, **kwargs)


def key_compile_cache() -> None:
    """`torch.compile` caches executables, under a key that knows neither our kernels nor a virtual slice.

    A graph of DTensors also holds its rank's offsets. torch tells ranks apart by their device, which here is
    `tpu:0` on all.
    """
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails

    @_compat.wrap(AOTAutogradCacheDetails, "__init__")
    def with_versions(torchs: Any, details: Any, *args: Any, **kwargs: Any) -> None:
        torchs(details, *args, **kwargs)
        details.tpu_dist = _native.VERSION, kernels.REVISION
        details.rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else None
        if _environment.is_virtual():
            from tpu_dist._virtual import plugin

            details.virtual_slice = plugin.describe().version


def keep_dropout_between_layers() -> None:
    """The core has Dynamo trace recurrent layers, whose decomposition in torch leaves their dropout out."""
    from torch._decomp import decompositions

    @_compat.wrap(decompositions, "_rnn_helper")
    def run_layers(
        torchs: Any,
        values: Any,
        hidden: Any,
        weights: Any,
        has_biases: bool,
        layers: int,
        odds: float,
        *rest: Any,
    ) -> Any:
        is_training, is_bidirectional = rest[:2]
        width, finals = 1 + is_bidirectional, []
        for layer in range(layers):
            own = slice(layer * width, (layer + 1) * width)
            values = torch.dropout(values, odds, True) if layer and odds and is_training else values
            values, final = torchs(values, hidden[own], weights[own], has_biases, 1, 0.0, *rest)
            finals += final
        return values, finals


def allow_empty_rms_norms() -> None:
    """For no rows, the core's backward kernel gives zeros that are not part of the graph, and then aborts."""

    def backward(
        _gradient: Any, values: Any, _shape: Any, _scale: Any, weight: Any, wanted: list[bool]
    ) -> Any:
        if values.numel() != 0:
            return NotImplemented
        return tuple(
            torch.zeros_like(each) if is_wanted and each is not None else None
            for each, is_wanted in zip((values, weight), wanted, strict=True)
        )

    seams.compile_backend._TPU_DECOMPOSITIONS[torch.ops.aten._fused_rms_norm_backward.default] = backward
