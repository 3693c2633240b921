"""Makes a rank of a process that tpurun did not start: one of torchrun's or `mp.spawn`'s, say.

The core reads its rank and its slice from the environment, once, as its runtime starts.
"""

import os
import socket
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tpu_dist import _compat, _environment, _native, _world
from tpu_dist._core import seams, virtual
from tpu_dist._errors import DistBackendError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_meeting_place: dist.Store | None = None
_has_joined = False
"""The variables are ours, not a launcher's."""


def _number(name: str) -> int | None:
    """Programs say -1 for none, and the variable may not be meant for torch at all."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _is_placed() -> bool:
    """Whether a launcher has described the slice, or has decided that the job uses none."""
    if os.environ.get("TORCH_TPU_SLICEBUILDER_ADDRESSES"):
        return True
    return not _environment.is_virtual() and "TPU_DIST_JOB_SECRET" in os.environ


def _join(rank: int, size: int, is_on_loopback: bool) -> None:
    global _has_joined
    slices = _number("TPU_DIST_VIRTUAL_SLICES") or 1
    on_virtual = (os.environ["TPU_DIST_VIRTUAL"], slices) if _environment.is_virtual() else None
    is_on_one_host = is_on_loopback or _number("LOCAL_WORLD_SIZE") == size
    variables = _native.variables_without_tpurun(rank, size, is_on_one_host, on_virtual)
    if not variables or (seams.device_ops._is_initialized() and not on_virtual):
        return
    if seams.device_ops._is_initialized():
        raise DistBackendError(
            f"rank {rank} used the tpu device before it knew its rank, and so has a device to itself, "
            "outside the slice. Call init_process_group before the first tpu tensor, or use tpurun"
        )
    _environment.set_variables(variables)
    was_spawned = _number("WORLD_SIZE") == 1
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    # The core insists on an address, which it does not use.
    defaults = {
        "LOCAL_RANK": rank,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
    }
    for name, default in defaults.items():
        if os.environ.get(name, "-1") == "-1" or (name.startswith("LOCAL_") and was_spawned):
            os.environ[name] = str(default)
    _has_joined = True
    if on_virtual:
        virtual.note_rank()


def join_by_environment() -> None:
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank is not None and size is not None and not _is_placed() and not seams.device_ops._is_initialized():
        _join(rank, size, os.environ.get("MASTER_ADDR") in _LOOPBACK)


def _share_meeting_place(store: dist.Store, rank: int) -> None:
    """The plugins of a virtual slice meet in a TCP store, which must outlive the program's own."""
    global _meeting_place
    key = "tpu_dist/virtual_store"
    if rank == 0:
        host = _world.store_host(store)
        listener = socket.create_server(("127.0.0.1" if host in (None, *_LOOPBACK) else host, 0))
        host, port = listener.getsockname()
        _meeting_place = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        store.set(key, f"{host}:{port}")
    os.environ["TPU_DIST_VIRTUAL_STORE"] = store.get(key).decode()


def join_by_group(store: dist.Store, rank: int, size: int, backend: str) -> None:
    """Called as the default group is made. The environment's rank comes first, unless its job is of one
    process: that one may have spawned the ranks."""
    join_by_environment()
    if not _is_placed() and (_number("RANK") is None or _number("WORLD_SIZE") in (None, 1)):
        try:
            _join(rank, size, _world.store_host(store) in (None, *_LOOPBACK))
        except (ValueError, DistBackendError):
            # A group of another backend, such as gloo, need not be the slice's.
            if "tpu" in backend or backend == dist.Backend.UNDEFINED:
                raise
    has_store = (
        "TPU_DIST_VIRTUAL_STORE" in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )
    if _has_joined and _environment.is_virtual() and _world.is_job(rank, size) and not has_store:
        _share_meeting_place(store, rank)


def take_ranks_from_groups() -> None:
    @_compat.wrap(c10d, "_new_process_group_helper")
    def helper(
        torchs: Any,
        size: int,
        rank: int,
        ranks: list[int],
        backend: str,
        store: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not ranks and not dist.is_initialized() and rank >= 0:
            join_by_group(store, rank, size, backend)
        return torchs(size, rank, ranks, backend, store, *args, **kwargs)
