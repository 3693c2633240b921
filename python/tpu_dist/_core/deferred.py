"""The collectives of this thread's open `spmd_safe` region, which the core has yet to launch."""

import contextlib
import re
import threading
from collections.abc import Iterator

import torch

from tpu_dist import _native
from tpu_dist._core import events, seams
from tpu_dist._errors import BOUNDED, DistBackendError
from tpu_dist._regions import guard, open_in, state


class _Region(threading.local):
    def __init__(self) -> None:
        self.launches: list[tuple[events.Event, list[torch.Tensor]]] = []
        """With their results. The core would drop one whose results are unused."""
        self.world: _native.World | None = None
        """The one whose rings wait for the region. Their launches would cut it on their members alone."""
        self.options = contextlib.ExitStack()
        """Ends the compiler options that hold in the region."""


region = _Region()


def is_dumped() -> bool:
    """Whether some rank prints the open region's graph."""
    return region.world is not None and region.world.any_rank_dumps


def flush() -> None:
    """Launches the open region's collectives, with the compute around them."""
    launches, region.launches = region.launches, []
    if not launches:
        return
    results, world = [result for _, own in launches for result in own], region.world
    try:
        if world is not None and world.dump is not None:
            world.dump_module("fused", seams.sync.computation_mlir(*results))
        seams.sync.synchronize(results, wait=False)
        for _, own in launches:
            # This raises for a launch that the core began by itself and could not make. It does not wait.
            seams.mlir.get_device_layout_if_materialized(own[0])
    except RuntimeError as error:
        # MLIR writes a bounded dimension as a question mark.
        is_bounded = re.search(r"tensor<(\d+x)*\?x", str(error))
        if world is not None:
            world.fail_region(BOUNDED if is_bounded else str(error))
        if is_bounded:
            raise DistBackendError(f"an spmd_safe region cannot be launched: {BOUNDED}") from error
        raise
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
