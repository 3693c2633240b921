"""Forms a job out of actors, from the driver."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from tpu_dist import _native
from tpu_dist._virtual import libraries
from tpu_dist.ray import _rank

Submit = Callable[..., Any]
"""Starts `function(*args)` in one actor, and returns the reference to its result."""


def virtual_runtime_env() -> dict[str, Any]:
    """The `runtime_env` for an actor that imports torch before it joins a virtual slice."""
    return {"env_vars": libraries.variables()}


def submitter(actor: Any) -> Submit:
    return lambda function, *args: actor.__ray_call__.remote(lambda _self: function(*args))


def gather(results: list[Any], deadline: float, doing: str) -> list[Any]:
    """Like `ray.get`, but a timeout says who is late."""
    pending = results
    while pending:
        done, pending = ray.wait(pending, timeout=max(deadline - time.monotonic(), 0))
        if not done:
            late = [position for position, result in enumerate(results) if result in pending]
            raise TimeoutError(f"actors {late} of {len(results)} did not {doing} in time")
        ray.get(done)
    return list(ray.get(results))


def find_locations(actors: Sequence[Submit], deadline: float) -> list[dict[str, Any]]:
    try:
        return gather([submit(_rank.location) for submit in actors], deadline, "start")
    except TimeoutError as error:
        raise TimeoutError(f"{error}; the cluster has these resources free: {free_resources()}") from None


def free_resources() -> dict[str, float]:
    free = ray.available_resources()
    return {name: free.get(name, 0) for name in ("CPU", "TPU")}


def form(
    ranks: Sequence[Submit],
    locations: list[dict[str, Any]],
    topology: str,
    *,
    virtual: bool,
    init_process_group: bool,
    collective_timeout: float,
    deadline: float,
) -> None:
    """`ranks` and `locations` are in rank order."""
    _native.check_locations(topology, locations, virtual)
    plugins = libraries.paths() if virtual else None
    [port] = gather([ranks[0](_rank.open_port)], deadline, "open the store's port")
    variables = _native.rank_variables(
        topology, locations, plugins, port, secrets.token_hex(32), secrets.randbits(56)
    )
    configured = [submit(_rank.configure, own) for submit, own in zip(ranks, variables, strict=True)]
    gather(configured, deadline, "take their variables")
    connected = [submit(_rank.connect, init_process_group, collective_timeout) for submit in ranks]
    gather(connected, deadline, "connect")


def join(
    actors: Sequence[Any],
    topology: str,
    *,
    virtual: bool = False,
    init_process_group: bool = True,
    timeout: float = 300,
    collective_timeout: float = 1800,
) -> list[Any]:
    """Makes a job of actors that already exist, one for each device, and returns them in rank order.

    Args:
        actors: In any order. Unless the slice is virtual, each holds `resources={"TPU": 1}`.
        topology: The shape of one slice, such as `v5e:2x4`. The number of actors gives the number of slices.
        virtual: Whether the devices are those of a virtual slice.
        init_process_group: If false, the actors call `torch.distributed.init_process_group()` themselves.
        timeout: Seconds for the actors to start and connect.
        collective_timeout: The process group's timeout, in seconds.

    Raises:
        ValueError: If the actors do not fill whole slices with one device each.
        TimeoutError: If some do not start or connect in time.
    """
    if len(set(actors)) != len(actors):
        raise ValueError("an actor is listed twice, and can be only one rank")
    deadline = time.monotonic() + timeout
    locations = find_locations([submitter(actor) for actor in actors], deadline)
    order = _native.rank_order(locations)
    form(
        [submitter(actors[position]) for position in order],
        [locations[position] for position in order],
        topology,
        virtual=virtual,
        init_process_group=init_process_group,
        collective_timeout=collective_timeout,
        deadline=deadline,
    )
    return [actors[position] for position in order]
