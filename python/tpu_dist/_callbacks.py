"""Keeps the order of collectives that futures' callbacks make.

With NCCL a collective's future is complete at once, so a callback runs where it is added, and its calls come
before the program's next one. Ours may be complete on one rank and not yet on another. So a callback that
cannot run at once becomes a *step*, which runs on a thread in its turn, and so does each later asynchronous
collective that must follow it. Any other call waits for those steps.

An *order* is a group's calls on one kind of tensor, or a thread's on `tpu` tensors, which share one device.
A step follows the earlier steps of its orders.
"""

import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from tpu_dist import _backlog, _compat, _native, _threads
from tpu_dist._errors import CollectiveTimeoutError
from tpu_dist._regions import promised, state


@dataclasses.dataclass(eq=False)
class Group:
    timeout: float


Order = tuple[Group | threading.Thread, bool]
"""The group or thread, and whether the tensors are on the CPU."""

Future = torch.futures.Future[Any]

unfinished: dict["Step", None] = {}
_last: dict[Order, "Step"] = {}
_lock = threading.RLock()
_running = threading.local()
_runners = _threads.Pool("tpu-dist-callback", 32)


@dataclasses.dataclass
class Landing:
    """Whether a call from outside any eager region writes `tpu` tensors as it ends. A future may be kept for
    long, so this holds neither the call nor its tensors."""

    is_on_tpu: bool


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a future stands for."""

    orders: frozenset[Order]
    """Those of its collectives. A message has none, since a receive may stay open while later calls end."""
    landings: tuple[Landing, ...]

    def lands_on_tpu(self) -> bool:
        return any(landing.is_on_tpu for landing in self.landings)


origins: weakref.WeakKeyDictionary[Future, Origin] = weakref.WeakKeyDictionary()


def _with_this_thread(orders: Collection[Order]) -> set[Order]:
    return {*orders, *((_threads.acting(), False) for _, on_cpu in orders if not on_cpu)}


def ahead_of(orders: Collection[Order]) -> list["Step"]:
    """The steps that this thread's next call must follow. A step's own calls are in their place already."""
    if _threads.is_deputy():
        return []
    return [step for order in _with_this_thread(orders) if (step := _last.get(order))]


def warn_if_unordered(orders: Collection[Order]) -> None:
    """As with gloo, nothing orders a callback's calls on another group's CPU tensors."""
    step = getattr(_running, "step", None)
    if step is not None and step.orders.isdisjoint(_with_this_thread(orders)):
        _threads.warn(
            f"the callback that was added at {step.site} makes a collective on another group or device than "
            "its future's. Wait for the callback before the next such call, or the ranks may order the "
            "two differently"
        )


def wait_for(steps: Iterable["Step"]) -> None:
    """A step's calls have their own timeouts, which say more. This one is for a callback that is stuck."""
    start = time.monotonic()
    for step in list(steps):
        while not step.ended.wait(0.25):
            _native.run_handlers()
            first = step.held_up_by()
            if first.began and time.monotonic() - max(start, first.began) > (most := 1.5 * first.timeout):
                raise CollectiveTimeoutError(
                    f"timed out after {most:g}s behind the callback that was added to a future at "
                    f"{first.site}. It may make collectives, so later ones wait until it returns"
                )


class Step:
    def __init__(
        self,
        orders: Collection[Order],
        task: Callable[["Step"], None],
        uses: Collection[tuple[torch.Tensor, bool]] = (),
    ) -> None:
        """`task` runs as if this thread ran it now. `uses` has its tensors, and whether it writes them."""
        self.ended, self.uses = threading.Event(), uses
        self.timeout = max(owner.timeout for owner, _ in orders if isinstance(owner, Group))
        self._earlier: list[Step] = []
        self.began: float | None = None
        """When its callback was called."""
        self.orders, thread = _with_this_thread(orders), _threads.acting()
        self.site, lockstep = _native.call_site(), state.lockstep
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def run() -> None:
            try:
                # Whoever waits for this step has the deadline.
                for step in self._earlier:
                    step.ended.wait()
                self._earlier, _running.step = [], self
                _native.assume_site(self.site)
                with (
                    _threads.deputy_of(thread),
                    promised(lockstep),
                    torch.inference_mode(inference),
                    torch.set_grad_enabled(grad),
                ):
                    task(self)
            finally:
                _running.step = None
                self.end()

        with _lock:
            self._earlier = ahead_of(self.orders)
            _last.update(dict.fromkeys(self.orders, self))
            unfinished[self] = None
            _runners.submit(run)

    def held_up_by(self) -> "Step":
        """The step that this one is waiting for in the end, or else itself."""
        step = self
        while earlier := next((each for each in step._earlier if not each.ended.is_set()), None):
            step = earlier
        return step

    def end(self) -> None:
        with _lock:
            for order in [order for order in self.orders if _last.get(order) is self]:
                del _last[order]
            unfinished.pop(self, None)
            self.uses = ()
        self.ended.set()


@contextlib.contextmanager
def cutting_region() -> Iterator[None]:
    """For a wait inside a region, whose result some ranks may have written before it and others not."""
    from tpu_dist._core import deferred

    with deferred.suspended():
        yield


def _await(future: Future) -> None:
    # Its callbacks get the error.
    with contextlib.suppress(Exception):
        future.wait()


def _add(torchs: Callable[..., Any], future: Future, callback: Callable[[Future], Any]) -> Any:
    origin = origins.get(future)
    if origin is None or not origin.orders:
        return torchs(future, callback)
    earlier = ahead_of(origin.orders)
    if state.depth or _threads.is_deputy() or (future.done() and not earlier):
        wait_for(earlier)
        _await(future)
        chained = torchs(future, callback)
    else:
        turn: Future = torch.futures.Future()

        def in_turn(given: Future) -> Any:
            try:
                return callback(future)
            finally:
                # Whoever sees the chained future complete must find the step gone.
                given.value().end()

        def task(step: Step) -> None:
            _await(future)
            step.began = time.monotonic()
            turn.set_result(step)

        chained = torchs(turn, in_turn)
        Step(origin.orders, task)
    if chained is not None:
        origins[chained] = origin
    return chained


def _ask(torchs: Callable[[Future], Any], future: Future) -> Any:
    origin = origins.get(future)
    if origin is None or not origin.lands_on_tpu():
        return torchs(future)
    if not state.depth:
        # This thread writes its own views, or stays here while another does.
        _backlog.land()
        return torchs(future)
    with cutting_region():
        # A thread that waits to write the result needs a moment to find the region open to it.
        time.sleep(0 if future.done() else 0.005)
        return torchs(future)


def take_over_futures() -> None:
    """The futures of other backends, and the program's own, are left as they are."""
    for name, method in (("then", _add), ("add_done_callback", _add), ("wait", _ask), ("done", _ask)):
        _compat.wrap(torch._C.Future, name)(method)

    @_compat.wrap(torch._C, "_collect_all")
    def collect_all(torchs: Callable[[list[Future]], Future], futures: list[Future]) -> Future:
        collected = torchs(futures)
        if ours := [origin for future in futures if (origin := origins.get(future))]:
            are_collectives = len(ours) == len(futures) and all(origin.orders for origin in ours)
            orders = frozenset(order for origin in ours if are_collectives for order in origin.orders)
            origins[collected] = Origin(orders, tuple(each for origin in ours for each in origin.landings))
        return collected
