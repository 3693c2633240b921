"""A job that owns its actors."""

import functools
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from ray.util.tpu import SlicePlacementGroup

from tpu_dist import _native
from tpu_dist.ray import _rank, _reserve
from tpu_dist.ray._join import gather, join, submitter, virtual_runtime_env

_T = TypeVar("_T")
_CAUSE_SECONDS = 10
"""After one rank fails, how long the others get to show whether one of them was the cause."""


class TpuRank:
    """A process to run functions in."""


def _first_cause(results: list[Any]) -> Exception | None:
    """A rank's death or its own error says more than the PeerLostError that it gives the others."""
    errors: list[Exception] = []
    for result in ray.wait(results, num_returns=len(results), timeout=_CAUSE_SECONDS)[0]:
        try:
            ray.get(result)
        except (RayActorError, RayTaskError) as error:
            errors.append(error)
    return min(errors, key=lambda error: "PeerLostError" in type(error).__name__, default=None)


class SliceGroup:
    """One actor for each device of one or more slices, with the default process group started in each.

    Args:
        topology: The shape of one slice, such as `v5e:2x4` or `v6e-8`.
        slices: How many slices to use. With `reservation`, it is the reservation's number.
        virtual: Run on a virtual slice, for which no TPU is reserved.
        chips_per_host: The chips of each Ray node, where no node of the slice is running yet to show it.
        reservation: A `ray.util.tpu.slice_placement_group` to use. It stays the caller's to shut down.
        init_process_group: If false, the ranks call `torch.distributed.init_process_group()` themselves.
        timeout: Seconds for each of reserving the slices and starting the actors.
        collective_timeout: The process group's timeout, in seconds.

    Raises:
        TimeoutError: If the cluster cannot supply the slices in time. Nothing stays reserved.
    """

    def __init__(
        self,
        topology: str,
        slices: int = 1,
        *,
        virtual: bool = False,
        chips_per_host: int | None = None,
        reservation: SlicePlacementGroup | None = None,
        init_process_group: bool = True,
        timeout: float = 300,
        collective_timeout: float = 1800,
    ) -> None:
        if not isinstance(slices, int) or slices < 1:
            raise ValueError(f"slices must be a whole number from 1 up, not {slices!r}")
        devices = _native.describe_slice(topology)["devices"] * slices
        self.actors: list[Any] = []
        """In rank order."""
        self._join = functools.partial(
            join,
            topology=topology,
            virtual=virtual,
            init_process_group=init_process_group,
            timeout=timeout,
            collective_timeout=collective_timeout,
        )
        common = {"num_cpus": 0, "runtime_env": virtual_runtime_env() if virtual else None}
        self._options: list[dict[str, Any]] = [common] * devices
        self._own = (
            None if virtual or reservation else _reserve.reserve(topology, slices, timeout, chips_per_host)
        )
        try:
            if reservation := reservation or self._own:
                self._options = [
                    common
                    | {
                        "resources": {"TPU": 1},
                        "scheduling_strategy": PlacementGroupSchedulingStrategy(*place),
                    }
                    for place in _reserve.bundles(reservation, topology, timeout)
                ]
            self.restart()
        except BaseException:
            self.shutdown()
            raise

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Starts `function(*args, **kwargs)` on every rank, and returns Ray's references in rank order."""
        if not self.actors:
            raise RuntimeError("this SliceGroup has been shut down")
        call = functools.partial(function, *args, **kwargs)
        return [submitter(actor)(_rank.run, call) for actor in self.actors]

    def run(
        self, function: Callable[..., _T], /, *args: Any, timeout: float = 7 * 86400, **kwargs: Any
    ) -> list[_T]:
        """Calls `function` on every rank and returns the results in rank order, or raises the first cause."""
        results = self.submit(function, *args, **kwargs)
        try:
            return gather(results, time.monotonic() + timeout, "finish")
        except (RayActorError, RayTaskError) as error:
            raise _first_cause(results) or error from None

    def restart(self) -> None:
        """Forms the group again on the same slices. Every actor is new: a process opens its device once."""
        if not self._options:
            raise RuntimeError("this SliceGroup has been shut down")
        self._kill_actors()
        actor_class = ray.remote(TpuRank)
        self.actors = [actor_class.options(**options).remote() for options in self._options]
        self.actors = self._join(self.actors)

    def shutdown(self) -> None:
        """Ends the actors, and frees the slices that this group reserved."""
        self._kill_actors()
        self._options = []
        if self._own is not None:
            self._own.shutdown()

    def _kill_actors(self) -> None:
        while self.actors:
            ray.kill(self.actors.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.shutdown()
