"""Starts the `tpu` device, and puts our backend, compiler and mesh in the core's places."""

from typing import Any

import torch

from tpu_dist import _accelerate, _autoload, _backend, _compat, _world
from tpu_dist._core import executor, graphs, seams, virtual

_library = torch.library.Library("aten", "IMPL")


def _take_over_meshes() -> None:
    """The core's version works only with its own process group."""
    cores_mesh = seams.device_mesh.topology_aware_mesh

    def topology_aware_mesh(*args: Any, **kwargs: Any) -> Any:
        from tpu_dist import mesh

        return (mesh.topology_aware_mesh if _world.current else cores_mesh)(*args, **kwargs)

    seams.device_mesh.topology_aware_mesh = topology_aware_mesh


def _allow_record_stream() -> None:
    """FSDP1 calls it, and the core lacks it. PJRT keeps a buffer for as long as a launch uses it."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", "PrivateUse1"):
        _library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")


def start() -> None:
    if _autoload.is_virtual():
        virtual.start()
    _world.leave_first()
    _backend.register()
    _compat.become_default()
    executor.take_over_regions()
    graphs.take_over_compiler()
    _take_over_meshes()
    _allow_record_stream()
    _accelerate.support()
