"""`should_stop`, with which a training loop hears of a preemption."""

import torch.distributed as dist

from tpu_dist import _environment, _native, _world
from tpu_dist._errors import ArgumentError


def should_stop() -> bool:
    """Whether to save and exit. Every rank calls it once a step, and all get `True` at the same call.

    That is soon after any rank, or its tpurun, has had SIGTERM or Slurm's warning, SIGUSR1. From the first
    call on, those signals no longer end the process. It waits only in a host that is
    far ahead of its device, since all that is queued must run before the job can stop.
    """
    if (world := _world.current) is not None:
        lost = world.size - dist.get_world_size() if world.shrunk_as else 0
        return _native.should_stop(world.native, lost)
    size = dist.get_world_size() if dist.is_initialized() else _environment.number_if_any("WORLD_SIZE")
    if size is not None and size > 1:
        raise ArgumentError(
            "should_stop: the ranks agree through a tpu_dist process group, and there is none. "
            'Call it after init_process_group, with the backend "tpu_dist"'
        )
    return _native.should_stop(None, 0)
