"""`torch.compile`'s options and its cache."""

from typing import Any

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
    """`torch.compile` caches executables, under a key that knows neither our kernels nor a virtual slice."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails

    @_compat.wrap(AOTAutogradCacheDetails, "__init__")
    def with_versions(torchs: Any, details: Any, *args: Any, **kwargs: Any) -> None:
        torchs(details, *args, **kwargs)
        details.tpu_dist = _native.VERSION, kernels.REVISION
        if _environment.is_virtual():
            from tpu_dist._core import virtual_plugin

            details.virtual_slice = virtual_plugin.describe().version
