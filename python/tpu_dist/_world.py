"""This process's membership of a job, which its groups share."""

import atexit
import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from tpu_dist import _native, _threads
from tpu_dist._errors import ArgumentError

if TYPE_CHECKING:
    from tpu_dist._core.executor import Executor

_native.skip_frames_under(
    [os.path.dirname(torch.__file__) + suffix for suffix in ("/", "_tpu/")]
    + [os.path.dirname(__file__) + "/", "<eval_with_key>", "<frozen"]
)

current: "World | None" = None
"""The world that spans the job."""
_open: list["World"] = []


def _store_host(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


class World:
    """Where another backend has the default group, a group of ours may be a world of its own."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, spans_job: bool) -> None:
        global current
        self.native = _native.World(store, _store_host(store), rank, size, timeout, _threads)
        self.size, self.spans_job = size, spans_job
        self.executor: Executor | None = None
        self._pid = os.getpid()
        _open.append(self)
        leave_first()
        if spans_job:
            current = self

    @functools.cached_property
    def device(self) -> _native.Device:
        from tpu_dist._core.executor import Executor

        self.executor = Executor(self.size)
        return _native.Device(self.native, self.executor)

    def close(self) -> None:
        global current
        if self in _open and self._pid == os.getpid():
            _open.remove(self)
            current = None if current is self else current
            self.native.close()


def leave_first() -> None:
    """Exit handlers run last to first, and ours needs the core, so call this after the core adds its own."""
    atexit.unregister(_leave)
    atexit.register(_leave)


def _leave() -> None:
    """Says goodbye, so that the other ranks can tell an exit from a crash."""
    error = getattr(sys, "last_value", None)
    for world in [world for world in _open if world._pid == os.getpid()]:
        if error is not None and world is current and "TPU_DIST_FLIGHT_DIR" in os.environ:
            world.native.save_flight_record(None, f"{type(error).__name__}: {error}")
        # The deadlines still hold here, which they would not in the core's own shutdown.
        if world.executor is not None and error is None:
            world.executor.drain()
        # The core's shutdown, which runs later, would call a barrier on a default group left standing.
        if world is current and dist.is_initialized():
            dist.destroy_process_group()
        world.close()
    if "tpu_dist._core.executor" in sys.modules:
        sys.modules["tpu_dist._core.executor"].finish()


def save_flight_record(folder: str | os.PathLike[str] | None = None) -> Path:
    """Writes this rank's recent calls as `rank-N.json`, for `tpu-dist report`, and returns the path.

    The folder defaults to `TPU_DIST_FLIGHT_DIR`, or else to one in the system's temporary folder.
    """
    if current is None:
        raise ArgumentError("there is no tpu_dist process group, so there is no flight record")
    return Path(current.native.save_flight_record(folder, None))
