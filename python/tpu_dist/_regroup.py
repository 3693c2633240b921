"""What torch must be told when a group gets other members, by `shrink_group` or by `reconfigure`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def equip(group: dist.ProcessGroup, backend: Any, devices: Iterable[torch.device]) -> None:
    """Has `backend` take the group's calls on all those devices."""
    for device in devices:
        group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)


def renumber(group: dist.ProcessGroup, ranks: Iterable[int] | None) -> None:
    """`ranks` are the members' in the default group. That one has none, and numbers the world afresh."""
    if ranks is None:
        c10d._update_default_pg(group)
        ranks = range(group.size())
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
