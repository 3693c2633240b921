"""Tells when the device reaches a point in its work, so that a launch can be timed.

A device runs its launches in order, so a tiny one of our own marks a point. The core's event would also
launch the constants that it has deferred, and ranks that time different calls would then compile differently.
"""

import contextlib
import queue
import threading
from collections.abc import Callable

import torch

from tpu_dist._core import seams

_Action = Callable[[], object]
_waiting: queue.SimpleQueue[tuple[torch.Tensor | None, list[_Action]] | None] = queue.SimpleQueue()
_thread: threading.Thread | None = None


def _serve() -> None:
    while (next_up := _waiting.get()) is not None:
        # Whoever reads the result of a failed launch gets its error.
        with contextlib.suppress(RuntimeError):
            if next_up[0] is not None:
                seams.sync.synchronize(next_up[0], wait=True)
        for action in next_up[1]:
            action()
        del next_up


def when_ready(result: torch.Tensor | None, *actions: _Action) -> None:
    """Runs `actions` on a thread of ours once the device has made `result`, and after all earlier ones."""
    global _thread
    if _thread is None:
        thread = threading.Thread(target=_serve, name="tpu-dist-stopwatch", daemon=True)
        thread.start()
        _thread = thread
    _waiting.put((result, list(actions)))


def catch_up(seconds: float) -> None:
    """Waits for the actions so far, but no longer than that."""
    if _thread is not None and _thread.is_alive():
        reached = threading.Event()
        when_ready(None, reached.set)
        reached.wait(seconds)


def end() -> None:
    """The device is idle and the core is about to shut down, so no thread may be inside it."""
    if _thread is not None:
        _waiting.put(None)
        _thread.join(5)
