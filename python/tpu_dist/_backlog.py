"""Keeps a group's asynchronous host calls in order where their tensors are staged.

A staged call copies its inputs when it is made, and writes its outputs only when it is waited for. So it must
wait for an earlier call that writes its tensors, and a later call must wait for it.
"""

from collections.abc import Iterable

import torch

from tpu_dist import _native
from tpu_dist._operands import Operands, each, needs_staging
from tpu_dist._work import Work


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors}


class Backlog:
    def __init__(self) -> None:
        self.staged: dict[Work, list[torch.Tensor]] = {}
        """The calls whose outputs are yet to be written, oldest first, with those outputs."""
        self._direct: dict[Work, list[torch.Tensor]] = {}
        """The others that may still be running."""

    def add(self, started: _native.Work, operands: Operands) -> Work:
        earlier, outputs = list(self.staged), list(each(operands.outputs))
        calls = self.staged if any(map(needs_staging, outputs)) else self._direct

        def finish() -> None:
            for other in earlier:
                other.failure()
            calls.pop(work, None)
            operands.unstage()

        work = Work([started], outputs, finish)
        while (oldest := next(iter(self._direct), None)) is not None and oldest.is_done():
            self._direct.pop(oldest, None)
        calls[work] = outputs
        return work

    def make_way(self, operands: Operands, wait: bool) -> None:
        """Finishes the calls that must come before this one. Their errors are the group's, and so its own."""
        if not (self.staged or self._direct):
            return
        tensors = list(each(operands.inputs + operands.outputs))
        earlier = (
            self.staged | self._direct if self._direct and any(map(needs_staging, tensors)) else self.staged
        )
        if earlier:
            own = _storages(tensors)
            for work, outputs in list(earlier.items()):
                if (wait and work in self.staged) or own & _storages(outputs):
                    work.failure()
