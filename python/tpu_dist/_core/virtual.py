"""Faults of the virtual slice, for tests."""

import math
import time

import torch

from tpu_dist import _environment
from tpu_dist._core import seams
from tpu_dist._virtual import plugin

_FAULT = "TPU_DIST_VIRTUAL_FAULT"
_LAUNCH_SECONDS = 600
"""How long the core may take to compile and launch what it has been given."""


def _wait_for_launches() -> None:
    """The core launches from a thread of its own, in order. This waits for it, not for the device."""
    marker = torch.zeros(1, device="cpu").to("tpu") + 1
    seams.sync.synchronize([marker], wait=False)
    deadline = time.monotonic() + _LAUNCH_SECONDS
    while not seams.sync.is_materialized(marker):
        if time.monotonic() > deadline:
            raise TimeoutError(f"torch-tpu did not launch its earlier work within {_LAUNCH_SECONDS} s")
        time.sleep(0.001)


def _require_slice() -> None:
    if not _environment.is_virtual():
        raise RuntimeError("only a virtual slice can stall or fail a launch: use `tpurun --virtual SLICE`")


def _plan(fault: str, after: int) -> None:
    _require_slice()
    if not isinstance(after, int) or not 0 <= after < 2**64:
        raise ValueError(f"after counts launches, so it must be a whole number from 0, not {after!r}")
    request = f"{fault},after={after:d}"
    if seams.device_ops._is_initialized():
        _wait_for_launches()
        plugin.call("plan_fault", request.encode())
    else:
        # The runtime reads it as it starts.
        _environment.set_variables({_FAULT: request})


def stall_launch(after: int = 0, seconds: float | None = None) -> None:
    """Holds up a launch on this process's device, for `seconds` or else until `release_launch`.

    It is the launch with collectives that comes after the next `after`. Making it still returns at once.
    """
    if seconds is not None and not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be None or a finite number from 0, not {seconds!r}")
    _plan("stall" if seconds is None else f"stall={float(seconds)}", after)


def fail_launch(after: int = 0) -> None:
    """Fails a launch on this process's device, and every later one with collectives until `release_launch`.

    It is the launch with collectives that comes after the next `after`. The other ranks wait for it.
    """
    _plan("fail", after)


def stall_transfers() -> None:
    """Holds up the transfers from this process's device to others, until `release_launch`."""
    _require_slice()
    plugin.call("stall_transfers")


def release_launch() -> None:
    """Ends this process's stall or failure, and forgets those that are yet to come.

    Launches that failed are run on zeros, so the other ranks finish theirs, with meaningless results.
    """
    _require_slice()
    if seams.device_ops._is_initialized():
        plugin.call("release")
    else:
        _environment.set_variables({_FAULT: None})
