"""The last step of `dist.shrink_group`, which puts the smaller group in the place of the old one."""

from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tpu_dist import _backend, _compat, _reconfigure, _regroup
from tpu_dist._errors import ArgumentError


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """The members that have died or left, by their rank in the group, as `dist.shrink_group` takes them.

    After a `PeerLostError` it waits until the loss is certain, for `TPU_DIST_HEARTBEAT_TIMEOUT` at most.
    """
    backend = _backend.default() if group is None else _backend.named(group.group_name)
    if backend is None:
        raise ArgumentError("lost_ranks: the group is not a tpu_dist group, or has been destroyed")
    return backend.native.lost_members()


def _replace(old: dist.ProcessGroup, excluded: set[int], backend: _backend.Backend) -> dist.ProcessGroup:
    """It uses no store, which may have gone with rank 0, and no counter, which other ranks would miss."""
    is_default = old is dist.group.WORLD
    ranks = [rank for place, rank in enumerate(dist.get_process_group_ranks(old)) if place not in excluded]
    (kind, store), config = c10d._world.pg_map[old], c10d._world.pg_backend_config[old]
    name = c10d.GroupName(backend.name_in_torch)

    if backend.first_store is None:
        backend.first_store = store
    store = dist.PrefixStore(f"{name}/", backend.first_store)
    new = dist.ProcessGroup(store, backend.rank(), backend.size())
    _regroup.equip(new, backend, old._device_types)
    new.bound_device_id = old.bound_device_id
    new._set_group_name(name)
    new._set_group_desc(old.group_desc)

    if is_default:
        for other in list(backend.world.backends):
            if other is not backend and backend.follows_a_fault:
                other.native.abort()
    dist.destroy_process_group(old)
    if is_default:
        backend.is_default, backend.world.shrunk_as = True, name
    c10d._register_pg_in_world(new, kind, store, name, config, add_to_default_tag=True)
    _regroup.renumber(new, None if is_default else ranks)
    return new


def take_over() -> None:
    @_compat.wrap(c10d, "_finalize_shrunk_group")
    def finalize(original: Any, info: Any, excluded: set[int], backend: Any) -> Any:
        if isinstance(backend, _backend.Backend):
            return _replace(info["process_group"], excluded, backend)
        if isinstance(backend, _reconfigure.Reconfigurable):
            return info["process_group"]
        return original(info, excluded, backend)
