"""Has TorchTitan build its meshes on the planner's layout instead of in rank order."""

import functools
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed import parallelism_context

from tpu_dist.mesh import topology_aware_mesh


def _world_mesh(
    context: Any, device_type: str, _shape: Any, *, mesh_dim_names: tuple[str, ...]
) -> DeviceMesh:
    """TorchTitan folds every mesh out of this one, as (pp, dp_replicate, dp_shard, cp, tp)."""
    # The planner sends the first axes across slices, and gives the last ones the best links.
    ranks = topology_aware_mesh((context.dp_replicate, context.pp, context.dp_shard, context.cp, context.tp))
    order = ranks.transpose(0, 1).flatten()
    return DeviceMesh(device_type, order, mesh_dim_names=mesh_dim_names, preserve_rank_order=True)


@functools.cache
def install() -> None:
    build_mesh = parallelism_context.ParallelismContext.build_mesh

    def build_placed_mesh(context: Any) -> Any:
        parallelism_context.init_device_mesh = functools.partial(_world_mesh, context)
        return build_mesh(context)

    parallelism_context.ParallelismContext.build_mesh = build_placed_mesh
