"""The checks of the hardware self-test, in the order in which they run."""

from collections.abc import Iterable
from dataclasses import dataclass

START = "start"
"""Every set of workers imports torch and makes the default group under this name."""
EXIT = "exit"
"""The last set of workers ends under this name."""


@dataclass(frozen=True)
class Check:
    function: str
    """`module.function` in this package. It takes a `context.Context`."""
    claim: str
    """What holds if it passes."""
    min_ranks: int = 1
    needs: tuple[str, ...] = ()


CHECKS = {
    "lazy-start": Check("runtime.lazy_start", "init_process_group starts the runtime, and no import does"),
    "device-index": Check("runtime.device_index", "the device has index 0; deepcopy and torch.load work"),
    "topology": Check("runtime.topology", "the devices' ids and coordinates form the slice"),
    "arithmetic": Check("arithmetic.products", "matrix products equal the CPU's"),
    "device": Check("routes.device", "every collective is right on the device"),
    "vote": Check("routes.vote", "every collective is right on subgroups that vote", 4),
    "lockstep": Check("routes.lockstep", "every collective is right on subgroups in lockstep", 4),
    "staging": Check("routes.staging", "every collective is right through host memory", 3),
    "transfers": Check("routes.transfers", "messages and rings are right from device to device", 3),
    "region": Check("routes.region", "every collective is right in an eager spmd_safe region", 2),
    "split": Check("routes.split", "every collective is right in a split graph", 2),
    "fused": Check("routes.fused", "the collectives that can be fused are right in a fused graph", 2),
    "bits": Check("routes.bits", "-0.0, NaN payloads and subnormals survive broadcast and gather", 2),
    "completion": Check("launches.completion", "a call is not complete while a peer is late", 2),
    "barrier": Check("launches.barrier", "a barrier holds every rank until the last one comes", 2),
    "layouts": Check("interop.layouts", "a tensor with a custom layout is moved rightly, or refused", 2),
    "core-ops": Check("interop.core_ops", "torch.ops.tpu's collectives are right", 2),
    "assignment": Check("interop.assignment", "the device assignment lists each rank's device"),
    "cold-cache": Check("cache.cold", "a new module is written to torch-tpu's shared cache", 2),
    "kill": Check("runtime.kill", "every rank is killed while it holds its chip"),
    "restart": Check("runtime.restart", "the chips can be opened again after the kill", needs=("kill",)),
    "warm-cache": Check("cache.warm", "new processes find that module cached", 2, ("cold-cache", "kill")),
    "timings": Check("timings.beside_the_core", "five collectives are timed beside torch-tpu's group", 2),
    "forms": Check("forms.beside_the_plain", "each form is right, and timed beside the plain one", 2),
    "peer-exit": Check("runtime.peer_exit", "a rank outlives a peer that exits early, and is told", 2),
}
_FRAME = {START: "the ranks meet and open their devices", EXIT: "the ranks exit cleanly"}


def claim(name: str) -> str:
    return _FRAME.get(name) or CHECKS[name].claim


def select(names: Iterable[str]) -> list[str]:
    """These checks and those that they need, in the order in which they run."""
    wanted = {each for name in names for each in (name, *CHECKS[name].needs)}
    return [name for name in CHECKS if name in wanted]
