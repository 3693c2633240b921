"""The distributed half of PyTorch on TPUs.

A training program need not import this package: `torch.distributed` finds the `tpu_dist` backend by itself.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_dist._errors import CollectiveMismatchError, CollectiveTimeoutError, PeerLostError
    from tpu_dist._preemption import should_stop
    from tpu_dist._ragged import ragged_all_to_all
    from tpu_dist._reconfigure import reconfigurable_group
    from tpu_dist._regions import spmd_safe
    from tpu_dist._shrink import lost_ranks
    from tpu_dist._stats import stats
    from tpu_dist._world import save_flight_record
    from tpu_dist.mesh import init_device_mesh, topology_aware_mesh

__all__ = [
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "PeerLostError",
    "init_device_mesh",
    "lost_ranks",
    "ragged_all_to_all",
    "reconfigurable_group",
    "save_flight_record",
    "should_stop",
    "spmd_safe",
    "stats",
    "topology_aware_mesh",
]

# Loaded on first use: torch imports this package as it starts, and the command line needs no torch.
_HOMES = {
    "CollectiveMismatchError": "_errors",
    "CollectiveTimeoutError": "_errors",
    "PeerLostError": "_errors",
    "init_device_mesh": "mesh",
    "lost_ranks": "_shrink",
    "ragged_all_to_all": "_ragged",
    "reconfigurable_group": "_reconfigure",
    "save_flight_record": "_world",
    "should_stop": "_preemption",
    "spmd_safe": "_regions",
    "stats": "_stats",
    "topology_aware_mesh": "mesh",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_dist' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tpu_dist.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
