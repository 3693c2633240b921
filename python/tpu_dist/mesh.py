"""Device meshes that follow the links of a slice."""

import math
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpu_dist import _backend, _core, _native, _world


def topology_aware_mesh(
    device_type: str | Sequence[int] = "tpu",
    mesh_shape: Sequence[int] | None = None,
    *,
    dcn_mesh_shape: Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
    traffic: Sequence[float] | None = None,
    twisted: bool = False,
) -> torch.Tensor:
    """Returns the world's ranks as an int64 tensor of `mesh_shape`, laid out along the links.

    Every rank must call it, since the ranks tell each other which devices they drive.

    Args:
        device_type: May be left out, as in `torch.tpu.distributed.topology_aware_mesh((2, 8))`. The
            layout always follows the job's TPU devices.
        mesh_shape: The size of each axis over the whole job, from the quietest to the busiest.
        dcn_mesh_shape: How many slices each axis spans. By default the quietest axes span them.
        allow_split_physical_axes: Has no effect: physical axes are split wherever that is better.
        contiguous_submeshes: Has no effect: a process drives one device, which is always contiguous.
        traffic: The relative traffic of each axis. It replaces the order of `mesh_shape`.
        twisted: Whether the slice is a twisted torus, which its devices do not report.

    Raises:
        ValueError: If the shapes do not fit the job, or its devices do not form whole slices.
    """
    if mesh_shape is None:
        if isinstance(device_type, str):
            raise TypeError("topology_aware_mesh needs a mesh_shape")
        mesh_shape = device_type
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() before topology_aware_mesh")
    if _world.current is not None and _world.current.shrunk_as:
        # No link of the slice is used any more.
        if math.prod(mesh_shape) != (left := dist.get_world_size()):
            raise ValueError(f"a mesh of {tuple(mesh_shape)} does not fit the {left} ranks that are left")
        return torch.arange(left, device="cpu").reshape(tuple(mesh_shape))
    plan = _native.plan_job_mesh(_core.all_devices(), twisted, mesh_shape, dcn_mesh_shape, traffic)
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=2)
    return torch.tensor(plan.ranks, dtype=torch.int64, device="cpu").reshape(tuple(mesh_shape))


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    dcn_mesh_shape: Sequence[int] | None = None,
    traffic: Sequence[float] | None = None,
    twisted: bool = False,
    lockstep: bool = False,
) -> DeviceMesh:
    """Returns a `DeviceMesh` on the layout of `topology_aware_mesh`. Its groups keep the ring order.

    Like torch's function of this name, it starts the default process group if there is none.

    `lockstep=True` promises that along each axis, all groups make the same calls on `tpu` tensors in the same
    order, as in FSDP and tensor parallelism. Their calls then need no vote. A pipeline breaks that promise.
    """
    names = None if mesh_dim_names is None else tuple(mesh_dim_names)
    if names is not None and not len(set(names)) == len(names) == len(mesh_shape):
        raise ValueError(f"mesh_dim_names needs a distinct name for each of {len(mesh_shape)} axes: {names}")
    if not dist.is_initialized():
        dist.init_process_group()
    ranks = topology_aware_mesh(
        device_type, mesh_shape, dcn_mesh_shape=dcn_mesh_shape, traffic=traffic, twisted=twisted
    )
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names, preserve_rank_order=True)
    for group in mesh.get_all_groups() if lockstep else ():
        # An axis that spans the world may be the default group, which is not this mesh's to promise for.
        if group.size() < dist.get_world_size() and (backend := _backend.backend_of(group)) is not None:
            backend.native.promise_lockstep()
    return mesh
