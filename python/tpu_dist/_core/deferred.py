"""The collectives of this thread's open `spmd_safe` region, which the core has yet to launch."""

import threading

import torch

from tpu_dist import _native
from tpu_dist._core import events, seams


class _Region(threading.local):
    def __init__(self) -> None:
        self.launches: list[tuple[events.Event, list[torch.Tensor]]] = []
        """With their results. The core would drop one whose results are unused."""
        self.world: _native.World | None = None
        """The one whose rings wait for the region. Their launches would cut it on their members alone."""


region = _Region()


def flush() -> None:
    """Launches the open region's collectives, with the compute around them."""
    launches, region.launches = region.launches, []
    if not launches:
        return
    results = [result for _, own in launches for result in own]
    if region.world is not None and region.world.dump is not None:
        region.world.dump_module("fused", seams.sync.computation_mlir(*results))
    seams.sync.synchronize(results, wait=False)
    events.record(*(event for event, _ in launches))
