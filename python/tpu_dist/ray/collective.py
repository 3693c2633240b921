"""Importing this registers the `tpu_dist` backend of `ray.util.collective`. Joining a group imports it."""

from typing import Any

import torch
import torch.distributed as dist
from ray.util.collective import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup


def _tensor(value: Any) -> torch.Tensor:
    """A NumPy array shares its memory with the tensor, so it receives the result."""
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(value)


def _op(options: Any) -> Any:
    return getattr(dist.ReduceOp, options.reduceOp.name)


class TpuDistGroup(BaseGroup):
    """The actors of a whole job, under their own ranks. Ray wraps every argument in a list of one."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "this actor is in no job: start it with SliceGroup, or pass it to tpu_dist.ray.join"
            )
        if (rank, world_size) != (dist.get_rank(), dist.get_world_size()):
            raise ValueError(
                f"a tpu_dist collective group is the whole job in rank order: this actor is rank "
                f"{dist.get_rank()} of {dist.get_world_size()}, not {rank} of {world_size}"
            )
        super().__init__(world_size, rank, group_name)

    @classmethod
    def backend(cls) -> str:
        return "TPU_DIST"

    @classmethod
    def check_backend_availability(cls) -> bool:
        return dist.is_available()

    def allreduce(self, tensor: Any, allreduce_options: Any = None) -> None:
        dist.all_reduce(_tensor(tensor[0]), _op(allreduce_options))

    def barrier(self, barrier_options: Any = None) -> None:
        dist.barrier()

    def reduce(self, tensor: Any, reduce_options: Any = None) -> None:
        dist.reduce(_tensor(tensor[0]), reduce_options.root_rank, _op(reduce_options))

    def allgather(self, tensor_list: Any, tensor: Any, allgather_options: Any = None) -> None:
        dist.all_gather([_tensor(part) for part in tensor_list[0]], _tensor(tensor[0]))

    def broadcast(self, tensor: Any, broadcast_options: Any = None) -> None:
        dist.broadcast(_tensor(tensor[0]), broadcast_options.root_rank)

    def reducescatter(self, tensor: Any, tensor_list: Any, reducescatter_options: Any = None) -> None:
        parts = [_tensor(part) for part in tensor_list[0]]
        dist.reduce_scatter(_tensor(tensor[0]), parts, _op(reducescatter_options))

    def send(self, tensor: Any, send_options: Any) -> None:
        dist.send(_tensor(tensor[0]), send_options.dst_rank)

    def recv(self, tensor: Any, recv_options: Any) -> None:
        dist.recv(_tensor(tensor[0]), recv_options.src_rank)


register_collective_backend(TpuDistGroup.backend(), TpuDistGroup)
