"""Has the core's own helpers, which know only its group, work with ours."""

import atexit
from typing import Any

from tpu_dist._core import seams


def keep_the_name() -> None:
    from tpu_dist import _backend

    register_cores = seams.torchcomms.register_torchcomms_tpu

    def register_torchcomms_tpu() -> Any:
        registered = register_cores()
        _backend.register()
        return registered

    seams.torchcomms.register_torchcomms_tpu = register_torchcomms_tpu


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
