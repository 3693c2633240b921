"""Eager `spmd_safe` regions, in which the core defers our collectives and fuses them with the rest."""

import threading
from typing import Any

from tpu_dist import _backlog, _callbacks, _threads, _world
from tpu_dist._core import deferred, offload, seams
from tpu_dist._regions import guard, open_in, state


def take_over() -> None:
    """Both `spmd_safe`s come through the core's two functions."""
    cores_enter, cores_exit = (
        seams.distributed.enter_spmd_safe_region,
        seams.distributed.exit_spmd_safe_region,
    )

    def enter() -> None:
        if state.depth or _world.current is not None:
            if not state.depth:
                # A callback's operations would cut the region on the ranks where it is late.
                _callbacks.wait_for(_callbacks.ahead_of([(_threads.acting(), False)]))
                deferred.hold_rings(_world.current.native if _world.current else None)
                with guard:
                    open_in.add(threading.get_ident())
                deferred.cut()
                seams.modes._push_eager_mode(seams.modes.DEFER_AND_FUSE)
                deferred.region.options = offload.apply()
            state.depth += 1
        cores_enter()

    def leave() -> None:
        cores_exit()
        # A region that began before our group is the core's alone.
        if state.depth:
            state.depth -= 1
            if not state.depth:
                try:
                    deferred.cut()
                finally:
                    deferred.region.options.close()
                    seams.modes._pop_eager_mode()
                    open_in.discard(threading.get_ident())
                    deferred.release_rings()
                if _backlog.pending:
                    _backlog.land()

    seams.distributed.enter_spmd_safe_region, seams.distributed.exit_spmd_safe_region = enter, leave


def defer_dumped_regions() -> None:
    """In the other eager modes the core's own thread launches operations at a moment that we cannot see, and
    printing their graph meanwhile can crash the process."""
    cores_push = seams.modes._push_eager_mode

    def push(mode: Any) -> None:
        is_printed = deferred.is_dumped() and mode != seams.modes.INTERNAL_COMPILE_FX_GRAPH
        cores_push(seams.modes.INTERNAL_DEFER_ALL if is_printed else mode)

    seams.modes._push_eager_mode = push
