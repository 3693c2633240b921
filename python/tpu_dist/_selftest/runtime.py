"""How a process's runtime starts and ends, and what its device looks like."""

import copy
import io
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tpu_dist
from tpu_dist import _core, _native, _patches
from tpu_dist._core import seams
from tpu_dist._selftest.context import Context

OUTLIVE_SECONDS = 20
"""How long libtpu gets to react to a process that has left its slice. The virtual slice has no timer."""
BUSY_SECONDS = 3
"""A chip that stays busy for longer could fail a restart, whose workers open it after importing torch."""


def lazy_start(context: Context) -> None:
    before, after, findings = context.before_start, context.after_start, context.findings
    findings.observe(
        before_init_process_group=before, after_init_process_group=after, patches=_patches.status()
    )
    findings.require(not before["started"], "the runtime had started before init_process_group")
    findings.require(after["started"], "init_process_group did not start the runtime")
    findings.require(after["device_count"] == 1, f"the process has {after['device_count']} devices, not 1")


def device_index(context: Context) -> None:
    findings, original = context.findings, torch.arange(4.0) + context.rank
    tensor = original.to("tpu")
    indices = {
        "current": torch.accelerator.current_device_index(),
        "tensor": tensor.device.index,
        "storage": tensor.untyped_storage().device.index,
        "new_storage": torch.UntypedStorage(8, device="tpu").device.index,
    }
    findings.observe(**indices)
    findings.require(not any(indices.values()), f"some device indices are not 0: {indices}")
    with findings.catching("deepcopy"):
        findings.require(
            torch.equal((copy.deepcopy(tensor) + tensor).cpu(), 2 * original), "deepcopy is wrong"
        )
    with findings.catching("torch.load"):
        torch.save(tensor, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        findings.require(torch.equal((loaded + tensor).cpu(), 2 * original), "torch.load is wrong")
    with findings.catching("torch's init_device_mesh"):
        init_device_mesh("tpu", (context.size,))


def topology(context: Context) -> None:
    findings, plan, devices = context.findings, context.settings.plan, _core.all_devices()
    ids, listed = [device["id"] for device in devices], list(seams.distributed.all_global_device_ids())
    findings.require(len(set(ids)) == context.size, f"some ranks share a device: their ids are {ids}")
    findings.require(
        sorted(listed) == sorted(ids), f"the client lists devices {listed}, and ranks hold {ids}"
    )

    slices = context.size // _native.describe_slice(plan["slice"])["devices"]
    planned = _native.plan_mesh(plan["slice"], slices, [context.size], None, None).devices()
    model = sorted(planned, key=lambda device: device["rank"])

    def place(device: dict[str, Any]) -> tuple[int, ...]:
        return device["slice"], *device["coords"], device["core"]

    if context.rank == 0:
        findings.observe(
            devices_by_rank=devices,
            ids_in_client_order=listed,
            ids_follow_ranks=ids == sorted(ids),
            places_match_model=sorted(map(place, devices)) == sorted(map(place, model)),
            ids_match_model={d["id"]: place(d) for d in devices} == {d["id"]: place(d) for d in model},
            ranks_match_model=list(map(place, devices)) == list(map(place, model)),
        )
    # Placement reads the true coordinates, so only devices that form no slice are a problem.
    ring = tpu_dist.topology_aware_mesh((context.size,)).tolist()
    findings.require(sorted(ring) == list(range(context.size)), f"the placed mesh is {ring}")


def kill(context: Context) -> None:
    context.ending = "kill"


def restart(context: Context) -> None:
    killed_at = max((entry.time for entry in context.earlier if entry.check == "kill"), default=None)
    if killed_at is None:
        context.findings.skip("no rank was killed")
        return
    context.findings.observe(
        seconds_that_the_chip_was_busy=round(context.chip_wait, 1),
        seconds_from_kill_to_first_tensor=round(context.started_at - killed_at),
    )
    problem = f"the chip was still busy {context.chip_wait:.1f} s after its holder had gone"
    context.findings.require(context.chip_wait < BUSY_SECONDS, problem)


def peer_exit(context: Context) -> None:
    """We skip the core's exit barrier, so a rank that saves a checkpoint may outlive all the others."""
    if context.rank == context.size - 1:
        context.ending = "leave"
        return
    findings, started = context.findings, time.monotonic()
    seconds = 1 if context.settings.plan["virtual"] else min(OUTLIVE_SECONDS, context.timeout.total_seconds())
    while time.monotonic() - started < seconds:
        tensor = torch.arange(4.0).to("tpu")
        findings.require((tensor + tensor).cpu().tolist() == [0, 2, 4, 6], "local arithmetic is wrong")
        time.sleep(0.5)
    findings.observe(seconds_outlived=seconds)
    try:
        dist.all_reduce(tensor := torch.ones(11, 13).to("tpu"))
        tensor.cpu()
    except tpu_dist.PeerLostError:
        return
    findings.add("an all_reduce succeeded without the rank that had left")
