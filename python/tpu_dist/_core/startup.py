"""Makes us the `tpu` device's backend, and has the core's helpers answer for our group."""

import atexit
from typing import Any

from tpu_dist import _compat, _environment, _native, _patches
from tpu_dist._core import joining, kernels, seams


def start() -> None:
    """Runs as torch is imported. It leaves the runtime alone, or a spawned child would take the chip."""
    joining.join_by_environment()
    if _environment.is_virtual():
        from tpu_dist._core import virtual

        virtual.start()
    _patches.apply(_patches.AT_IMPORT)
    _patches.watch_imports()


def keep_the_name() -> None:
    from tpu_dist import _backend

    register_cores = seams.torchcomms.register_torchcomms_tpu

    def register_torchcomms_tpu() -> Any:
        registered = register_cores()
        _backend.register()
        return registered

    seams.torchcomms.register_torchcomms_tpu = register_torchcomms_tpu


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


def shut_down_last() -> None:
    """Our own leaving needs the runtime, and comes after every exit handler."""
    from tpu_dist import _world

    cores = seams.device_module.TpuDeviceModule._shutdown_runtime
    _world.leave_at_exit()
    atexit.unregister(cores)
    _world.after_leaving.append(cores)


def take_over_meshes() -> None:
    from tpu_dist import _world

    cores_mesh = seams.device_mesh.topology_aware_mesh

    def topology_aware_mesh(*args: Any, **kwargs: Any) -> Any:
        from tpu_dist import mesh

        return (mesh.topology_aware_mesh if _world.current else cores_mesh)(*args, **kwargs)

    seams.device_mesh.topology_aware_mesh = topology_aware_mesh


def share_device_assignment() -> None:
    from tpu_dist import _backend

    cores_ids = seams.distributed.rank_to_device_id

    def rank_to_device_id(backend: Any) -> Any:
        if not isinstance(backend, _backend.Backend):
            return cores_ids(backend)
        return [backend.world.device_ids[rank] for rank in backend.members]

    seams.distributed.rank_to_device_id = rank_to_device_id
