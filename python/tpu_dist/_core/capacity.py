"""Reports a `ragged_all_to_all` that was given more rows than fit. The program does not wait for that."""

import contextlib
import os
import queue
import sys
import threading

import torch

from tpu_dist import _native
from tpu_dist._core import seams

_checks: queue.Queue[tuple[_native.Group, int, torch.Tensor, bool]] = queue.Queue(4096)
_reader = threading.Lock()
_pid = os.getpid()


def _fault(rank: int, totals: list[int], may_drop: bool) -> str | None:
    arriving, kept, sent, least, rows = totals
    if least < 0:
        return f"rank {rank} has a count of {least}"
    if sent > rows:
        return f"the counts of rank {rank} add up to {sent}, but its tensor has {rows} rows"
    if arriving > kept and not may_drop:
        return (
            f"rank {rank} was sent {arriving} rows, but its capacity is {kept}, and the rest were "
            "dropped. Raise the capacity, or pass may_drop=True"
        )
    return None


def _read() -> None:
    while True:
        group, rank, totals, may_drop = _checks.get()
        try:
            # A launch that has failed is reported as such.
            with contextlib.suppress(RuntimeError):
                if fault := _fault(rank, totals.cpu().tolist(), may_drop):
                    # The program may make no further call that could raise this.
                    print(f"tpu_dist: ragged_all_to_all: {fault}", file=sys.stderr, flush=True)
                    group.fail(f"ragged_all_to_all: {fault}")
        finally:
            del group, totals
            _checks.task_done()


def check_later(group: _native.Group, rank: int, totals: torch.Tensor, may_drop: bool) -> None:
    """`totals` are the rows arriving, kept and sent, the least count, and the rows of the tensor."""
    seams.sync.synchronize(totals, wait=False)
    if _reader.acquire(blocking=False):
        threading.Thread(target=_read, name="tpu-dist-capacity", daemon=True).start()
    _checks.put((group, rank, totals, may_drop))


def finish() -> None:
    """Waits for the checks so far. Each follows a launch that has a deadline."""
    if _pid == os.getpid():
        _checks.join()
