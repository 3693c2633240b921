"""Shows in a profile how long the device took to come to a collective, and to finish it.

A span can begin only on a thread that is profiled, so both begin at the call. The collective's own time,
with its wait for the other ranks, is from the end of the first to the end of the second.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from tpu_dist import _compat
from tpu_dist._core import stopwatch

_LAST_WAIT_SECONDS = 30
_open: set[torch.futures.Future[None]] = set()
_ending = threading.Lock()
_ends_in_time = False


def are_wanted() -> bool:
    return _ends_in_time and profiler._is_profiler_enabled


def _end(future: torch.futures.Future[None]) -> None:
    with _ending:
        if future in _open:
            _open.remove(future)
            future.set_result(None)


def begin(name: str, is_after: bool) -> Callable[[], None]:
    """Gives what ends the span, on any thread."""
    future = torch.futures.Future[None]()
    label = f"device: until {'the end' if is_after else 'the start'} of tpu_dist:{name}"
    with profiler.record_function(label) as span:
        span._call_end_callbacks_on_future(future)
    _open.add(future)
    return functools.partial(_end, future)


def end_with_the_profile() -> None:
    """A span that ended later would be lost, and would write into memory that the profiler has freed."""
    global _ends_in_time

    @_compat.wrap(profiler, "_disable_profiler")
    def disable(original: Any) -> Any:
        if _open:
            stopwatch.catch_up(_LAST_WAIT_SECONDS)
        for future in list(_open):
            _end(future)
        return original()

    _ends_in_time = True
