"""Eager `spmd_safe` regions, in which the core defers our collectives and fuses them with the rest."""

import contextlib
import threading
from collections.abc import Iterator

from tpu_dist import _backlog, _world
from tpu_dist._core import seams
from tpu_dist._core.deferred import flush, region
from tpu_dist._regions import guard, open_in, state


def _cut() -> None:
    """Launches all that is deferred, so that nothing before this point is fused with anything after it."""
    flush()
    seams.sync.synchronize(None, wait=False)


def _hold_rings() -> None:
    if (world := _world.current) is not None:
        world.native.open_region()
        region.world = world.native


def _release_rings() -> None:
    world, region.world = region.world, None
    if world is not None:
        world.close_region()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Cuts the open region in two, around work that differs between ranks. Its promise of lockstep holds."""
    _cut()
    before = state.depth, state.lockstep
    state.depth, state.lockstep = 0, True
    _release_rings()
    try:
        yield
    finally:
        state.depth, state.lockstep = before
        _hold_rings()
        _cut()


def take_over() -> None:
    """Both `spmd_safe`s come through the core's two functions."""
    cores_enter, cores_exit = (
        seams.distributed.enter_spmd_safe_region,
        seams.distributed.exit_spmd_safe_region,
    )

    def enter() -> None:
        if state.depth or _world.current is not None:
            if not state.depth:
                _hold_rings()
                with guard:
                    open_in.add(threading.get_ident())
                _cut()
                seams.modes._push_eager_mode(seams.modes.DEFER_AND_FUSE)
            state.depth += 1
        cores_enter()

    def leave() -> None:
        cores_exit()
        # A region that began before our group is the core's alone.
        if state.depth:
            state.depth -= 1
            if not state.depth:
                try:
                    _cut()
                finally:
                    seams.modes._pop_eager_mode()
                    open_in.discard(threading.get_ident())
                    _release_rings()
                if _backlog.pending:
                    _backlog.land()

    seams.distributed.enter_spmd_safe_region, seams.distributed.exit_spmd_safe_region = enter, leave
