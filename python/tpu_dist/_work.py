"""`torch.distributed.Work` for our calls, and the futures behind `get_future`."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _backlog, _callbacks, _compat, _native, _threads
from tpu_dist._errors import CollectiveTimeoutError
from tpu_dist._regions import state

_local = threading.local()


def seconds(timeout: timedelta | None) -> float | None:
    """torch gives zero, or minus one millisecond, for "no timeout"."""
    return timeout.total_seconds() if timeout is not None and timeout > _ZERO else None


_ZERO = timedelta(0)


Parts = Sequence["_native.Work | Work | Postponed"]


@_compat.untraced
class Work(dist.Work):
    """One or more calls. `call` is the one in the backlog that must have landed before a wait ends."""

    _on_device = False

    def __init__(
        self,
        parts: Parts = (),
        results: list[torch.Tensor] | None = None,
        call: _backlog.Call | None = None,
        orders: Iterable[_callbacks.Order] = (),
        covers: _backlog.Backlog | None = None,
    ) -> None:
        """It has `orders` unless it holds a message. A barrier `covers` its group's earlier calls."""
        super().__init__()
        self._parts, self._results, self._call = parts, results or [], call
        self._orders, self._covers = orders, covers
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def landings(self) -> Iterator[_callbacks.Landing]:
        if self._call is not None and self._call.precedes_regions:
            yield _callbacks.Landing(is_on_tpu=True)
        for part in self._parts:
            if isinstance(part, Work | Postponed):
                yield from part.landings()

    def lands_on_tpu(self) -> bool:
        return any(landing.is_on_tpu for landing in self.landings())

    def wait(self, timeout: timedelta | None = None) -> bool:
        if state.depth and self.lands_on_tpu():
            with _callbacks.cutting_region():
                return self.wait(timeout)
        for part in self._parts:
            if isinstance(part, Work | Postponed):
                part.wait(timeout)
            else:
                part.wait(seconds(timeout))
        if self._call is not None:
            self._call.finish()
        if _backlog.pending:
            _backlog.land() if self._covers is None else self._covers.land_all()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_done(self) -> bool:
        return all(part.is_done() for part in self._parts) and (self._call is None or self._call.is_done())

    def failure(self) -> Exception | None:
        """Waits for the calls, and gives their error."""
        try:
            self.wait()
        except Exception as error:
            return error
        return None

    def is_completed(self) -> bool:
        done = self.is_done()
        if done:
            self.failure()
        return done

    def is_success(self) -> bool:
        return not self.is_done() or self.failure() is None

    def exception(self) -> Exception | None:
        return self.failure() if self.is_done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def _source_rank(self) -> int:
        peer = self._parts[0].peer() if self._parts else None
        return -1 if peer is None else peer

    def peer(self) -> int | None:
        return None

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if _compat.answer_probe(self):
            return _UNUSED
        if self._future is None:
            settled: torch.futures.Future[Any] = torch.futures.Future()
            self._future = _compat.failable(settled)
            origin = _callbacks.Origin(frozenset(self._orders), tuple(self.landings()))
            _callbacks.origins[self._future] = origin
            # On the device, results may be used at once. A callback that waits for a further call must not
            # need the thread that it is running on.
            is_in_callback = getattr(_local, "settles", False) or (self._orders and _threads.is_deputy())
            cuts_region = state.depth and origin.lands_on_tpu()
            if self._on_device or is_in_callback or (self.is_done() and not cuts_region):
                self._settle(settled)
            else:
                (_settlers if self._orders else _message_settlers).submit(lambda: self._settle_apart(settled))
        return self._future

    def _settle_apart(self, future: torch.futures.Future[Any]) -> None:
        _local.settles = True
        self._settle(future)

    def _settle(self, future: torch.futures.Future[Any]) -> None:
        error = self.failure()
        future.set_result(self._results if error is None else error)


@_compat.untraced
class Launch(Work):
    """One call on the device that covers no other. It is the usual Work, so it is made in few steps."""

    _call, _on_device, _covers, _future = None, True, None, None
    _parts: tuple[_native.Work]

    def __init__(
        self, launch: _native.Work, results: list[torch.Tensor], orders: Iterable[_callbacks.Order]
    ) -> None:
        dist.Work.__init__(self)
        self._parts, self._results, self._orders = (launch,), results, orders

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._parts[0].wait(seconds(timeout) if timeout else None)
        if _backlog.pending:
            _backlog.land()
        return True


class Postponed:
    """An asynchronous collective that is made once the callbacks before it have run."""

    def __init__(
        self,
        name: str,
        orders: Collection[_callbacks.Order],
        uses: Collection[tuple[torch.Tensor, bool]],
        make: Callable[[], Work | None],
    ) -> None:
        self._name, self._work, self._landing = name, Work(), _callbacks.Landing(is_on_tpu=False)
        self._error: Exception | None = None

        def task(_step: _callbacks.Step) -> None:
            try:
                self._work = make() or self._work
                self._landing.is_on_tpu = self._work.lands_on_tpu()
            except Exception as error:
                self._error = error

        self._step = _callbacks.Step(orders, task, uses)

    def wait(self, timeout: timedelta | None) -> None:
        if seconds(timeout) is None:
            _callbacks.wait_for([self._step])
        elif not self._step.ended.wait(seconds(timeout)):
            raise CollectiveTimeoutError(
                f"{self._name} timed out after {seconds(timeout)}s: it follows the callback of an earlier "
                "call's future, which has not run to its end"
            )
        if self._error is not None:
            raise self._error
        self._work.wait(timeout)

    def is_done(self) -> bool:
        return self._step.ended.is_set() and self._work.is_done()

    def landings(self) -> Iterator[_callbacks.Landing]:
        """A region waits for its thread's steps before it opens, so there this is settled."""
        yield self._landing

    def peer(self) -> int | None:
        return None


def wait_at_synchronize() -> None:
    """With NCCL, waiting for the device is a wait for every call too."""

    def synchronize(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not _threads.is_deputy():
            steps = list(_callbacks.unfinished)
            _callbacks.wait_for(step for step in steps if not all(on_cpu for _, on_cpu in step.orders))
        _backlog.finish_on_tpu()
        with _native.Idle():
            original(*args, **kwargs)

    from tpu_dist._core import seams

    _compat.wrap(torch._C, "_accelerator_synchronizeDevice")(synchronize)
    _compat.wrap(seams.streams, "synchronize")(synchronize)


_UNUSED: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()


_settlers = _threads.Pool("tpu-dist-future", 32)
"""Each waits for one call, and completes its future, which needs the GIL. The calls finish without them."""
_message_settlers = _threads.Pool("tpu-dist-future", 1024)
"""Collectives end in order, but any receive may stay open while later ones end."""
