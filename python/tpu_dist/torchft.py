"""A process group for torchft's Manager, with each slice a replica."""

import hashlib
import importlib.util
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tpu_dist import _native, _reconfigure, _world
from tpu_dist._compat import NAME
from tpu_dist._errors import CollectiveTimeoutError
from tpu_dist._patches.torchft import import_without_telemetry

if importlib.util.find_spec("torchft") is None:
    raise ModuleNotFoundError(
        'tpu_dist.torchft needs torchft: pip install "tpu-dist[torchft]"', name="torchft"
    )
# A process with no tpu device has had no patches yet.
import_without_telemetry()

from torchft.process_group import ProcessGroupWrapper, create_store_client  # noqa: E402

__all__ = ["ProcessGroup"]


def _read_handles(store: dist.Store, size: int, timeout: timedelta) -> list[str]:
    """The store's own wait would not say who is missing."""
    keys, start, limit = [str(rank) for rank in range(size)], time.monotonic(), timeout.total_seconds()
    while not store.check(keys):
        waited = time.monotonic() - start
        if waited > limit and (missing := [rank for rank, key in enumerate(keys) if not store.check([key])]):
            error = CollectiveTimeoutError(
                f"{_native.name_ranks(missing)} of the quorum did not come within {limit:g}s"
            )
            error.ranks = tuple(missing)
            raise error
        time.sleep(min(waited / 8, 0.05))
    return [handle.decode(errors="replace") for handle in store.multi_get(keys)]


class ProcessGroup(ProcessGroupWrapper):  # type: ignore[misc]
    """Joins this rank to the same rank of each other replica, for CPU and `tpu` tensors."""

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        self._group: Any = _reconfigure.reconfigurable_group(timeout)
        super().__init__(timeout, self._group)

    def configure(
        self, store_addr: str, replica_id: str, rank: int, world_size: int, *_: Any, **__: Any
    ) -> None:
        """The Manager calls it for each quorum, with a part of one replica's store that is new."""
        self._group.backend.leave()
        store = dist.PrefixStore(NAME, create_store_client(store_addr, self._timeout))
        self._group.backend.toward = _world.store_host(store)
        store.set(str(rank), dist._get_reconfigure_handle(self._group))
        handles = _read_handles(store, world_size, self._timeout)
        uuid = int.from_bytes(hashlib.sha256(store_addr.encode()).digest()[:7])
        dist._reconfigure(uuid, handles, self._group).wait()

    def abort(self, errored: bool = True) -> None:
        self._group.abort()

    def shutdown(self) -> None:
        if self._group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(self._group)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self._group.backend.set_timeout(timeout)

    def getBackendName(self) -> str:
        return NAME
