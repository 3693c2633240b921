"""Reserves whole slices through Ray's slice placement groups."""

import math
from typing import Any

import ray
from ray.util.tpu import SlicePlacementGroup, slice_placement_group

from tpu_dist import _native
from tpu_dist.ray._join import free_resources

_RAY_GENERATIONS = {"v5e": "v5litepod", "tpu7x": "v7x"}


def _counting_hint(topology: str) -> str:
    """KubeRay gives a node one `TPU` for each chip, and a rank needs one for each device."""
    per_chip = _native.describe_slice(topology)["devices_per_chip"]
    if per_chip == 1:
        return ""
    return (
        f". Each chip has {per_chip} devices, so every node needs RAY_TPU_RESOURCE_PER_CHIP={per_chip} "
        f"and {per_chip} TPU resources for each chip"
    )


def _shortage(topology: str, slices: int, timeout: float) -> TimeoutError:
    devices = _native.describe_slice(topology)["devices"] * slices
    return TimeoutError(
        f"Ray could not reserve {slices} x {topology} ({devices} TPU devices) in {timeout:g} s, with these "
        f"resources free: {free_resources()}. Add nodes, raise `timeout`, or pass virtual=True"
        + _counting_hint(topology)
    )


def _chips_on_nodes(labels: dict[str, str], devices_per_chip: int) -> int | None:
    """The chips of the largest live node with these labels. A 2x4 of v5e or v6e may be two hosts of four, and
    a tpu7x host may be two nodes, one in each container."""
    nodes = [node for node in ray.nodes() if node["Alive"] and labels.items() <= node["Labels"].items()]
    return (
        max((int(node["Resources"].get("TPU", 0)) for node in nodes), default=0) // devices_per_chip or None
    )


def reserve(topology: str, slices: int, timeout: float, chips_per_host: int | None) -> SlicePlacementGroup:
    """One bundle for each device."""
    facts = _native.describe_slice(topology)
    generation = _RAY_GENERATIONS.get(facts["generation"], facts["generation"])
    label = {"ray.io/accelerator-type": f"TPU-{generation.upper()}"}
    shape, chips = "x".join(map(str, facts["dims"])), math.prod(facts["dims"])
    on_nodes = _chips_on_nodes(label | {"ray.io/tpu-topology": shape}, facts["devices_per_chip"])
    usual = chips // facts["hosts"]
    chips_per_host = chips_per_host or min(on_nodes or usual, usual)
    try:
        return slice_placement_group(  # type: ignore[no-any-return]
            shape,
            generation,
            resources_per_bundle={"TPU": 1, "CPU": 0},
            num_slices=slices,
            chips_per_vm=chips_per_host,
            tpu_resource_per_chip=facts["devices_per_chip"],
            bundle_label_selector=[label] * (facts["devices"] * slices),
            head_reservation_timeout_s=timeout,
            # Ray pins bundles to hosts only on a slice of several. It would spread those of a one-host slice.
            pg_per_slice=True,
            strategy="STRICT_PACK" if chips <= chips_per_host else "SPREAD",
        )
    except TimeoutError as error:
        raise _shortage(topology, slices, timeout) from error


def bundles(reservation: SlicePlacementGroup, topology: str, timeout: float) -> list[tuple[Any, int]]:
    """Waits for the reservation, and returns the placement group and the bundle of each device."""
    try:
        groups = reservation.slice_placement_groups
    except ValueError:
        groups = [group for group in [reservation.placement_group] if group is not None]
    devices = _native.describe_slice(topology)["devices"] * reservation.num_slices
    places = [
        (group, index)
        for group in groups
        for index, bundle in enumerate(group.bundle_specs)
        for _ in range(int(bundle.get("TPU", 0)))
    ]
    if len(places) != devices:
        raise ValueError(
            f"the reservation holds {len(places)} TPU devices, "
            f"but {reservation.num_slices} x {topology} has {devices}{_counting_hint(topology)}"
        )
    _, pending = ray.wait([group.ready() for group in groups], num_returns=len(groups), timeout=timeout)
    if pending:
        raise _shortage(topology, reservation.num_slices, timeout)
    return places
