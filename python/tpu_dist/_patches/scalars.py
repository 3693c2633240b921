"""The device buffers that the core keeps for ever, one for each Python scalar that a thread has used.

Adam's bias correction and a schedule's rates are new at every step, so a week's run would fill the device.
"""

import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tpu_dist import _native
from tpu_dist._core import seams
from tpu_dist._patches.methods import Method

_STEPS = 100
_READS = 1000
"""For a loop with no optimizer."""


class _Counts(threading.local):
    steps = reads = 0


def _can_forget() -> bool:
    """In a region, one scalar would become two inputs of the graph, and perhaps on one rank alone."""
    from tpu_dist._regions import state

    is_compiling = seams.modes._get_eager_mode() == seams.modes.INTERNAL_COMPILE_FX_GRAPH
    return not (state.depth or is_compiling) and bool(seams.device_ops._is_initialized())


def forget_now_and_then() -> None:
    cache, counts = _native.ScalarCache(seams.device_ops.__file__), _Counts()

    def forget() -> None:
        counts.steps = counts.reads = 0
        cache.clear()

    def forget_in_backward_passes() -> None:
        """Those run on a thread of autograd's."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.empty(0, device="tpu", requires_grad=True)
            leaf.register_hook(lambda _: cache.clear())
            torch.autograd.grad(leaf.view(0), leaf, leaf.detach())

    def after_step(*_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        counts.steps += 1
        if counts.steps >= _STEPS and _can_forget():
            forget()
            forget_in_backward_passes()

    class Read(Method):
        def call(self, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
            counts.reads += 1
            if counts.reads >= _READS and _can_forget():
                forget()
            return self.torchs(tensor, *args, **kwargs)

    register_optimizer_step_post_hook(after_step)
    for name in ("cpu", "item", "tolist"):
        Read.install(name)
