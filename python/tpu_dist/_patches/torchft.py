"""Lets torchft's gloo group reduce `tpu` tensors, as it does a GPU's: through host memory."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist._compat import wrap


class _Staged(dist.Work):
    """Writes the results on the thread that waits, if one does."""

    def __init__(self, work: dist.Work, tensors: list[torch.Tensor], copies: list[torch.Tensor]) -> None:
        super().__init__()
        self._work, self._tensors, self._copies = work, tensors, copies

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._work.wait(timeout or timedelta(0))
        copies, self._copies = self._copies, []
        for tensor, copy in zip(self._tensors, copies, strict=False):
            tensor.data.copy_(copy)
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        def land(_ended: Any) -> list[torch.Tensor]:
            self.wait()
            return self._tensors

        return self._work.get_future().then(land)


def stage_for_gloo() -> None:
    @wrap(sys.modules["torchft.process_group"].ProcessGroupGloo, "allreduce")
    def allreduce(theirs: Any, group: Any, tensors: list[torch.Tensor], opts: Any) -> Any:
        if not any(tensor.device.type == "tpu" for tensor in tensors):
            return theirs(group, tensors, opts)
        copies = [tensor.data.cpu().contiguous() for tensor in tensors]
        return _Staged(theirs(group, copies, opts), tensors, copies)
