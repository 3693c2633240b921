"""The collectives of this thread's open `spmd_safe` region, which the core has yet to launch."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch

from tpu_dist import _native
from tpu_dist._core import events, seams
from tpu_dist._errors import DistBackendError
from tpu_dist._regions import guard, open_in, state


class _Region(threading.local):
    def __init__(self) -> None:
        self.launches: list[tuple[events.Event, list[torch.Tensor]]] = []
        """With their results. The core would drop one whose results are unused."""
        self.world: _native.World | None = None
        """The one whose rings wait for the region. Their launches would cut it on their members alone."""


region = _Region()


def mode() -> Any:
    """The region's eager mode. In the usual one the core's own thread launches operations that repeat, at a
    moment that we cannot see, and printing their graph meanwhile can crash the process."""
    is_printed = region.world is not None and region.world.any_rank_dumps
    return seams.modes.INTERNAL_DEFER_ALL if is_printed else seams.modes.DEFER_AND_FUSE


def flush() -> None:
    """Launches the open region's collectives, with the compute around them."""
    launches, region.launches = region.launches, []
    if not launches:
        return
    results = [result for _, own in launches for result in own]
    try:
        if region.world is not None and region.world.dump is not None:
            region.world.dump_module("fused", seams.sync.computation_mlir(*results))
        seams.sync.synchronize(results, wait=False)
    except RuntimeError as error:
        # MLIR writes a bounded dimension as a question mark.
        if not re.search(r"tensor<(\d+x)*\?x", str(error)):
            raise
        raise DistBackendError(
            "an spmd_safe region cannot be launched: a tensor has a dimension that torch_tpu's mark_dynamic "
            "has bounded, and a collective needs one shape on every rank. Pad the tensor to its bound, or "
            "leave it unmarked"
        ) from error
    events.record(*(event for event, _ in launches))


def cut() -> None:
    """Launches all that is deferred, so that nothing before this point is fused with anything after it."""
    flush()
    seams.sync.synchronize(None, wait=False)


def hold_rings(world: _native.World | None) -> None:
    if world is not None:
        world.open_region()
        region.world = world


def release_rings() -> None:
    world, region.world = region.world, None
    if world is not None:
        world.close_region()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Cuts the open region in two, around work that differs between ranks. Its promise of lockstep holds."""
    cut()
    before = state.depth, state.lockstep
    state.depth, state.lockstep = 0, True
    world = region.world
    release_rings()
    open_in.discard(threading.get_ident())
    try:
        yield
    finally:
        state.depth, state.lockstep = before
        hold_rings(world)
        with guard:
            open_in.add(threading.get_ident())
        cut()
