"""The core's transfers from device to device, which only its own process group offers.

That group swaps a receive's descriptor through its store. A group of one rank on a store of ours therefore
gives the descriptor of a receive, and sends to any descriptor, and the extension carries them between the
ranks.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist._core import executor, seams
from tpu_dist._native import count_staged
from tpu_dist._tensors import fresh_copy

_knows_the_devices = False


class _Slot(dist.Store):
    """Gives one descriptor, whatever the key."""

    descriptor = b""

    def get(self, key: str) -> bytes:
        return self.descriptor


class Transfers:
    """The extension calls these methods from its own threads, under the `Transfers` trait's contract."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        """Every rank makes one, since the core's first group must span the job."""
        global _knows_the_devices
        if not _knows_the_devices:
            seams.distributed.create_process_group(store, rank, size, timeout)
            _knows_the_devices = True
        self._timeout = timeout
        self._idle: dict[type, list[tuple[Any, Any]]] = {_Slot: [], dist.HashStore: []}

    @contextlib.contextmanager
    def _group(self, kind: type) -> Iterator[tuple[Any, Any]]:
        """One that no other thread is using, with its store of this `kind`."""
        try:
            group, store = self._idle[kind].pop()
        except IndexError:
            group = seams.distributed.create_process_group(store := kind(), 0, 1, self._timeout)
        yield group, store
        self._idle[kind].append((group, store))

    def receive(self, dtype: str, shape: list[int]) -> tuple[torch.Tensor, bytes]:
        # Unlike `torch.empty`, this defers no operation, which another thread's region could pick up.
        tensor = seams.mlir.placeholder(shape, getattr(torch, dtype))
        # The runtime writes the descriptor from a thread of its own, which must not need the GIL.
        with self._group(dist.HashStore) as (group, store):
            group.recv([tensor], 0, 0)
            (key,) = store.list_keys()
            return tensor, store.get(key)

    def wait(self, tensor: torch.Tensor) -> None:
        seams.sync.synchronize(tensor, wait=True)

    def send(self, tensor: torch.Tensor, descriptor: bytes) -> None:
        with self._group(_Slot) as (group, slot):
            slot.descriptor = descriptor
            group.send([tensor], 0, 0).wait()

    def download(self, tensor: torch.Tensor) -> bytes:
        return tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()

    @staticmethod
    def compile(text: str, outputs: list[tuple[str, list[int]]]) -> executor.Program:
        program = executor.Program(text, outputs)
        program.needs_witness = False
        return program


def at_true_size(tensor: torch.Tensor) -> torch.Tensor:
    """A bounded tensor's buffer is larger than its shape, and only the host can cut it down."""
    base = tensor if tensor._base is None else tensor._base
    if not executor.is_bounded(base):
        return tensor
    count_staged(base.nbytes + tensor.nbytes)
    # The core cannot read a view of one.
    whole = base.detach().cpu()
    return (whole if base is tensor else tensor._view_func(whole)).to(tensor.device)  # type: ignore[attr-defined]


def hold(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Whole tensors as they are now, in the default layout, with their launches queued."""
    held = [fresh_copy(each) if executor.custom_layout(each) else each.clone() for each in tensors]
    seams.sync.synchronize(held, wait=False)
    return held


def hold_to_send(tensor: torch.Tensor) -> torch.Tensor:
    """The same, as a buffer of exactly its type. The core frees its copy of a view before that is sent."""
    (held,) = hold([tensor])
    is_view = seams.mlir.get_device_layout_if_materialized(held) is None
    return executor.copier(held.dtype, held.shape).launch([held])[0] if is_view else held
