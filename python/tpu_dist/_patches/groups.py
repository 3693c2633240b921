"""`torch.distributed`'s handling of groups and backends."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tpu_dist import _environment
from tpu_dist._compat import NAME, wrap

_MENDED = "this torch does not need it"


def _is_ours(group: dist.ProcessGroup) -> bool:
    return any(group._get_backend(device).name() == NAME for device in group._device_types)


def record_once() -> str | None:
    """torch's own flight recorder would take a quarter of a small call."""
    if _environment.is_set("TORCH_FR_BUFFER_SIZE") or _environment.is_set("TORCH_NCCL_TRACE_BUFFER_SIZE"):
        return "torch's flight recorder is asked for"
    getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(NAME)
    return None


def mend_split_group() -> str | None:
    if torch.__version__ >= "2.16":
        return _MENDED

    @wrap(dist.ProcessGroup, "split_group")
    def split_group(
        original: Any, group: dist.ProcessGroup, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        # A backend that answers None for a rank outside the new group crashes the process.
        return (
            None if group.rank() not in ranks and _is_ours(group) else original(group, ranks, *args, **kwargs)
        )

    return None


def mend_gather_single() -> str | None:
    if torch.__version__ >= "2.16":
        return _MENDED

    @wrap(dist.ProcessGroup, "gather_single")
    def gather_single(original: Any, group: dist.ProcessGroup, output: Any, tensor: Any, opts: Any) -> Any:
        backend: Any = group._get_backend(tensor.device)
        return (
            backend.gather_single(output, tensor, opts)
            if backend.name() == NAME
            else original(group, output, tensor, opts)
        )

    return None


def mend_ephemeral_timeout() -> None:
    @wrap(dist.ProcessGroup, "_add_ephemeral_timeout")
    def add_ephemeral_timeout(_original: Any, group: dist.ProcessGroup, timeout: timedelta) -> None:
        # One backend may serve several devices.
        for backend in {group._get_backend(device) for device in group._device_types}:
            backend._add_ephemeral_timeout(timeout)


def become_default() -> None:
    """Makes us the default for CPU tensors too. torch would set up the accelerator only."""

    @wrap(c10d, "_new_process_group_helper")
    def helper(
        original: Any, size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        backend = dist.Backend(NAME) if backend == dist.Backend.UNDEFINED else backend
        return original(size, rank, ranks, backend, *args, **kwargs)
