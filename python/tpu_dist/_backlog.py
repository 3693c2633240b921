"""Asynchronous calls on the host route that have yet to end, or to have their results written.

A staged call copies its inputs when it is made, and its results *land* in its outputs once it has ended. A
message runs beside the group's queue. So a call waits here for the earlier ones that the queue cannot order.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable, Iterator

import torch

from tpu_dist import _native, _threads
from tpu_dist._regions import guard, open_in, state
from tpu_dist._tensors import span_of, storage_id

pending: dict[int, "Call"] = {}
"""Every group's, by token."""
_ready: dict[int, "Call"] = {}
"""Those that have ended, in that order."""
_ended, _tokens, _lock = _native.Ended(), itertools.count(), threading.RLock()
_lander: threading.Thread | None = None
_is_over = False

_REGION_SECONDS = 60
"""The longest that a result waits for another thread's region, which may be waiting for it in turn."""

_Uses = dict[int, dict["Call", list[tuple[torch.Tensor, bool]]]]
"""For each storage: the calls that use it, with their tensors and whether they write them."""


def _surely_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For views of one storage. Waiting for a message that only might could deadlock a halo exchange."""

    def starts_in(inner: torch.Tensor, outer: torch.Tensor) -> bool:
        offset = inner.storage_offset() * inner.itemsize - outer.storage_offset() * outer.itemsize
        return bool(0 <= offset < (outer.nbytes if outer.is_contiguous() else 1))

    return bool(first.numel() and second.numel()) and (starts_in(first, second) or starts_in(second, first))


def _may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def span(view: torch.Tensor) -> range:
        start = int(view.storage_offset())
        end = start + span_of(view.shape, view.stride())
        return range(start * view.itemsize, end * view.itemsize if view.numel() else 0)

    one, other = span(first), span(second)
    return max(one.start, other.start) < min(one.stop, other.stop)


def conflicts(uses: Iterable[tuple[torch.Tensor, bool]], tensor: torch.Tensor, writes: bool) -> bool:
    """Whether a use of `tensor` must follow those earlier ones, which say whether they write."""
    return any(
        (writes or wrote) and storage_id(other) == storage_id(tensor) and _may_overlap(tensor, other)
        for other, wrote in uses
    )


class Call:
    def __init__(
        self,
        backlog: "Backlog",
        work: _native.Work,
        uses: _Uses,
        tensors: Iterable[tuple[torch.Tensor, bool]],
    ) -> None:
        self.token, self._backlog, self._work, self._uses = next(_tokens), backlog, work, uses
        self._staged = work.staged if work.staged and work.staged.targets else None
        self._thread, self._storages = _threads.acting(), set[int]()
        self.lands_on_tpu = self._staged is not None and not self._staged.targets[0][0].is_cpu
        self.precedes_regions = self.lands_on_tpu and not open_in
        """It writes `tpu` tensors, and no eager region was open when it was made."""
        self._error: Exception | None = None
        with _lock:
            for tensor, writes in tensors:
                self._storages.add(storage := storage_id(tensor))
                uses.setdefault(storage, {}).setdefault(self, []).append((tensor, writes))
            pending[self.token] = self
            _ended.watch(work, self.token, self._staged is not None)
            if self._staged is not None:
                _start_lander()

    def is_done(self) -> bool:
        return self.token not in pending or self._work.is_done()

    def finish(self) -> None:
        """Waits until it has landed. Its error is its group's, and so that of the call that waits."""
        if self.token in pending:
            self._work.wait(None)
        if pending:
            self._land_between_regions()
        if self._error is not None:
            raise self._error

    def _land_between_regions(self) -> None:
        """A write would cut another thread's region, and only on the ranks where this call ended late."""
        deadline = time.monotonic() + _REGION_SECONDS
        while True:
            with _lock, guard:
                is_held = (
                    self.precedes_regions
                    and open_in - {threading.get_ident()}
                    and _threads.is_beside(threading.main_thread())
                )
                if not is_held or time.monotonic() > deadline:
                    return land(self)
                if self.token not in pending:
                    return None
            time.sleep(0.001)

    def _precedes(self, later: "Call") -> bool:
        """As on NCCL's stream, a wait for a call on `tpu` tensors covers the group's earlier ones."""
        return later.lands_on_tpu and self._backlog is later._backlog and self.token < later.token

    def _may_land(self) -> bool:
        """Whether this thread can write the results now, though nobody has asked for them.

        The core rewrites the whole base of a view, which would race with the caller's use of other parts.
        """
        targets = [tensor for tensor, _ in self._staged.targets] if self._staged else []
        if not targets or targets[0].is_cpu:
            return True
        if state.depth or open_in - {threading.get_ident()}:
            return False
        is_own = self._thread is _threads.acting() or (
            not self._thread.is_alive() and _threads.acting() is threading.main_thread()
        )
        return (is_own and not _threads.is_deputy()) or all(map(_native.is_whole, targets))

    def _land(self) -> None:
        del _ready[self.token]
        try:
            if self._staged is not None:
                self._work.wait(None)
                self._staged.unstage()
        except Exception as error:
            self._error = error
        finally:
            del pending[self.token]
            for storage in self._storages:
                del self._uses[storage][self]
                if not self._uses[storage]:
                    del self._uses[storage]


def land(wanted: Call | None = None) -> None:
    """Writes the results of the calls that have ended, where that is safe, and always those of `wanted`."""
    # No region may open meanwhile: a write that only this rank makes there would change its module.
    with _lock, guard:
        _ready.update((token, pending[token]) for token in _ended.take())
        needed = wanted._storages if wanted is not None and wanted.token in _ready else set()
        held: set[int] = set()
        for call in list(_ready.values()):
            is_free = state.tracing is None and not call._storages & held and call._may_land()
            is_covered = wanted is not None and not open_in and call._precedes(wanted)
            if call is wanted or call._storages & needed or is_free or is_covered:
                call._land()
            else:
                held |= call._storages


def _start_lander() -> None:
    def run() -> None:
        while True:
            _ended.wait()
            with _lock:
                if _is_over:
                    return
                land()

    global _lander
    if _lander is None:
        lander = threading.Thread(target=run, name="tpu-dist-land", daemon=True)
        # Python may refuse a new thread as it exits. Results then land at the next call or wait.
        with contextlib.suppress(RuntimeError):
            lander.start()
            _lander = lander


def finish_on_tpu() -> None:
    """Waits until every call that writes `tpu` tensors has landed."""
    for call in [call for call in list(pending.values()) if call.lands_on_tpu]:
        call.finish()


def end() -> None:
    """The interpreter is about to shut down, and no thread may be inside torch then."""
    global _is_over
    with _lock:
        _is_over = True


class Backlog:
    """One group's calls. Those on the tensors' own memory are *direct*, and the queue orders them."""

    def __init__(self) -> None:
        self._direct: _Uses = {}
        self._staged: _Uses = {}
        self._sends: _Uses = {}
        self._receives: _Uses = {}
        self.last_on_tpu: Call | None = None
        """The newest staged collective on `tpu` tensors. A launch that follows it does not wait for it."""

    def add(
        self, name: str, work: _native.Work, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> Call:
        is_staged = bool(work.staged and work.staged.targets)
        uses = {"send": self._sends, "recv": self._receives}.get(
            name, self._staged if is_staged else self._direct
        )
        # A staged input has been copied.
        read = [tensor for tensor in inputs if not _native.needs_staging(tensor)] if work.staged else inputs
        call = Call(
            self, work, uses, [*((tensor, False) for tensor in read), *((tensor, True) for tensor in outputs)]
        )
        if uses is self._staged and not outputs[0].is_cpu:
            self.last_on_tpu = call
        return call

    def land_all(self) -> None:
        """Writes the results of every call that has ended, whichever thread made it."""
        with _lock:
            land()
            ended = [call for call in _ready.values() if call._backlog is self]
        for call in ended:
            call._land_between_regions()

    def make_way(
        self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], in_batch: bool
    ) -> None:
        """Finishes the calls that must come before this one. The messages of one batch run side by side."""
        land()
        with _lock:
            earlier = set(self._in_the_way(name, inputs, outputs, in_batch))
        for call in sorted(earlier, key=lambda call: call.token):
            call.finish()

    def _in_the_way(
        self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], in_batch: bool
    ) -> Iterator[Call]:
        is_message = name in ("send", "recv")
        tensors = [*((tensor, False) for tensor in inputs), *((tensor, True) for tensor in outputs)]
        # The extension is about to refuse any other layout.
        tensors = [each for each in tensors if each[0].layout is torch.strided]
        joins_queue = not is_message and not any(_native.needs_staging(tensor) for tensor, _ in tensors)
        for tensor, writes in tensors:
            for uses, overlap, matters in (
                (self._direct, _may_overlap, not joins_queue),
                (self._staged, _may_overlap if is_message else None, True),
                (self._sends, _surely_overlap, writes),
                (self._receives, _surely_overlap, not (name == "recv" or in_batch)),
            ):
                for call, used in uses.get(storage_id(tensor), {}).items() if matters else ():
                    if any(
                        (writes or wrote) and (overlap is None or overlap(tensor, other))
                        for other, wrote in used
                    ):
                        yield call
