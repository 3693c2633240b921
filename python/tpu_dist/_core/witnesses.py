"""Tells when launches have finished on the device, or have failed, at little cost to the caller.

Only a launch's results hold its error, and waiting for one is the only way to ask about it. A TPU cannot
reuse the memory of a result that is kept, so each launch has a *witness*, a small result to keep.

Two threads do the waiting. The *sweeper* waits for the newest witness, and then checks all before it at once.
The *scout* takes them one by one, which costs more, and shows where the device is. It runs only while the
program waits for a launch, or the sweeper is held up, or a launch has failed.
"""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable

import torch

from tpu_dist._core import seams

MOST_BYTES = 16 << 10
"""A result up to this size is its own witness, which spares a small call a second one."""
_SWEEP_SECONDS = 0.25
"""A sweep that takes longer is held up."""
_SETTLE_SECONDS = 0.002
"""A witness that has been waited for this long was not ready."""
_ANSWER_SECONDS = 0.1
"""The longest that a question waits for a thread to get that far."""

_open: set["Witnesses"] = set()


@dataclasses.dataclass
class _Waiter:
    target: int = 0
    """It works until this many launches have finished."""
    since: float | None = None
    """When it began the wait that it is in."""


class Witnesses:
    def __init__(self) -> None:
        self._pending: collections.deque[torch.Tensor] = collections.deque()
        self.add = self._pending.append
        """Takes the next launch's witness. The extension calls it, and numbers the launches from 0."""
        self._finished = 0
        self._failures: dict[int, RuntimeError] = {}
        self._sweeper, self._scout = _Waiter(), _Waiter()
        self._changed = threading.Condition()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=work, name="tpu-dist-witness", daemon=True)
            for work in ((self._sweeper, self._sweep), (self._scout, self._step))
        ]
        for thread in self._threads:
            thread.start()
        _open.add(self)

    @property
    def _added(self) -> int:
        return self._finished + len(self._pending)

    def newest(self) -> torch.Tensor | None:
        """The last launch's witness, unless that is known to have finished."""
        with self._changed:
            return self._pending[-1] if self._pending else None

    def query(self, number: int, is_awaited: bool) -> tuple[bool, int]:
        """Whether this launch has finished, and how many have succeeded. It raises if this one has failed."""
        with self._changed:
            if number >= self._finished:
                self._ask(number, is_awaited)
            if number in self._failures:
                raise self._failures[number]
            return number < self._finished, next(iter(self._failures), self._finished)

    def _ask(self, number: int, is_awaited: bool) -> None:
        start, sweeper, scout = time.monotonic(), self._sweeper, self._scout
        sweeper.target = self._added
        if is_awaited:
            scout.target = max(scout.target, number + 1)
        elif sweeper.since is not None and start - sweeper.since > _SWEEP_SECONDS:
            scout.target = self._added
        self._changed.notify_all()
        while number >= self._finished and time.monotonic() - start < _ANSWER_SECONDS:
            since = (scout if scout.target > self._finished else sweeper).since
            if since is not None and time.monotonic() - since > _SETTLE_SECONDS:
                return
            self._changed.wait(_SETTLE_SECONDS)

    def _serve(self, waiter: _Waiter, work: Callable[[], None]) -> None:
        with self._changed:
            while not (self._is_closed and not self._pending):
                if waiter.target > self._finished:
                    work()
                    self._changed.notify_all()
                else:
                    self._changed.wait()

    def _wait(self, waiter: _Waiter, witnesses: list[torch.Tensor]) -> RuntimeError | None:
        waiter.since = time.monotonic()
        self._changed.release()
        try:
            # Waking up for each would cost more than the launches do.
            seams.sync.synchronize(witnesses[-1], wait=True)
            if len(witnesses) > 1:
                seams.sync.synchronize(witnesses, wait=True)
        except RuntimeError as error:
            return error.with_traceback(None)
        finally:
            self._changed.acquire()
            waiter.since = None
        return None

    def _advance(self, count: int) -> None:
        while self._finished < count:
            self._pending.popleft()
            self._finished += 1

    def _sweep(self) -> None:
        witnesses = list(self._pending)
        count = self._finished + len(witnesses)
        if self._wait(self._sweeper, witnesses) is None:
            self._advance(count)
        else:
            self._scout.target, self._sweeper.target = count, 0

    def _step(self) -> None:
        number = self._finished
        if (error := self._wait(self._scout, [self._pending[0]])) is not None:
            self._failures[number] = error
        self._advance(number + 1)

    def close(self) -> None:
        """No more launches come. The threads end with the last one."""
        with self._changed:
            self._is_closed = True
            self._sweeper.target = self._scout.target = self._added
            self._changed.notify_all()
        _open.difference_update(
            [each for each in _open if not any(map(threading.Thread.is_alive, each._threads))]
        )


def end() -> None:
    """The device is idle and the core is about to shut down, so no thread may be inside it."""
    for witnesses in list(_open):
        witnesses.close()
        for thread in witnesses._threads:
            thread.join(5)
