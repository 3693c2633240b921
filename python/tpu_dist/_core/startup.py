"""Starts the `tpu` device, and puts our backend, compiler and mesh in the core's places."""

from typing import Any

from tpu_dist import _autoload, _backend, _compat, _world
from tpu_dist._core import executor, graphs, seams, virtual


def _take_over_meshes() -> None:
    """The core's version works only with its own process group."""
    cores_mesh = seams.device_mesh.topology_aware_mesh

    def topology_aware_mesh(*args: Any, **kwargs: Any) -> Any:
        from tpu_dist import mesh

        return (mesh.topology_aware_mesh if _world.current else cores_mesh)(*args, **kwargs)

    seams.device_mesh.topology_aware_mesh = topology_aware_mesh


def start() -> None:
    if _autoload.is_virtual():
        virtual.start()
    _backend.register()
    _compat.become_default()
    executor.take_over_regions()
    graphs.take_over_compiler()
    _take_over_meshes()
