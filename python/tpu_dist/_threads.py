"""What the process group needs to know of the program's threads."""

import contextlib
import queue
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

import torch

MAIN = threading.main_thread().ident
_others: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
"""Not their identifiers, which later threads inherit."""
_pooled: set[threading.Thread] = set()
_deputies: dict[int, threading.Thread] = {}
"""By identifier, our threads that are doing another's work, and that other."""


@contextlib.contextmanager
def deputy_of(thread: threading.Thread) -> Iterator[None]:
    """The calls in the body count as that thread's."""
    _deputies[threading.get_ident()] = thread
    try:
        yield
    finally:
        del _deputies[threading.get_ident()]


def is_deputy() -> bool:
    return threading.get_ident() in _deputies


def note_caller() -> None:
    """Notes a call from a thread other than the main one. Autograd's works in step with the main one."""
    if (thread := acting()) is not threading.main_thread():
        _others.add(thread)


def is_other() -> bool:
    """Whether this is a thread that has made calls beside the main one."""
    return _deputies.get(threading.get_ident(), threading.current_thread()) in _others


def acting() -> threading.Thread:
    """This thread; or for autograd's, the main one; or for a deputy, the one that it stands in for."""
    if (thread := _deputies.get(threading.get_ident())) is not None:
        return thread
    return threading.current_thread() if torch._C._current_graph_task_id() == -1 else threading.main_thread()


def is_in_main_backward() -> bool:
    """Whether this is autograd's thread, in a program whose calls all come from the main one."""
    return torch._C._current_graph_task_id() != -1 and not _deputies and not _others


def main_frame() -> FrameType | None:
    return sys._current_frames().get(MAIN or 0)


def is_only_thread() -> bool:
    """Whether no other thread could make a call. A daemon that has made none is taken to be a helper."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return not _deputies and all(thread.daemon and thread not in _others for thread in others)


def warn(message: str) -> None:
    warnings.warn(f"tpu_dist: {message}", stacklevel=1)


def is_beside(thread: threading.Thread) -> bool:
    """Whether that thread may be running its program while this one runs."""
    return threading.get_ident() != thread.ident and torch._C._current_graph_task_id() == -1


def to_hold(caller: threading.Thread) -> list[threading.Thread]:
    """The threads that may be writing a tensor as this one writes the result of `caller`'s call into it."""
    if not is_beside(caller) and caller not in _pooled:
        return []
    threads = dict.fromkeys([caller, threading.main_thread()])
    return [thread for thread in threads if thread not in _pooled and thread.is_alive() and is_beside(thread)]


class Pool:
    """Threads that begin tasks in order. They are daemons, unlike those of a `ThreadPoolExecutor`, so that a
    receive that stays open does not hold up the exit."""

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._room = threading.Semaphore(most)

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        if not self._idle.acquire(blocking=False) and self._room.acquire(blocking=False):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        _pooled.add(threading.current_thread())
        while True:
            self._tasks.get()()
            self._idle.release()
