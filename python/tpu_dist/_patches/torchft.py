"""What torchft needs to be imported, and to take `tpu` tensors in its own gloo group."""

import sys
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _environment
from tpu_dist._compat import wrap


def _load_telemetry(load: _environment.Load, module: ModuleType) -> None:
    try:
        load(module)
    except ImportError as error:
        if not (error.name or "").startswith("opentelemetry"):
            raise
        if _environment.text("TORCHFT_USE_OTEL") not in (None, "false"):
            error.add_note('For TORCHFT_USE_OTEL, torchft needs: pip install "opentelemetry-sdk<1.46"')
            raise
        # It is all that the rest of torchft takes from there, and with telemetry off it does nothing.
        vars(module)["setup_logger"] = lambda _name: None


def import_without_telemetry() -> None:
    sys.meta_path.insert(0, _environment.Watcher("torchft.otel", _load_telemetry))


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
    """As gloo does with a GPU's tensors."""

    @wrap(sys.modules["torchft.process_group"].ProcessGroupGloo, "allreduce")
    def allreduce(theirs: Any, group: Any, tensors: list[torch.Tensor], opts: Any) -> Any:
        if not any(tensor.device.type == "tpu" for tensor in tensors):
            return theirs(group, tensors, opts)
        copies = [tensor.data.cpu().contiguous() for tensor in tensors]
        return _Staged(theirs(group, copies, opts), tensors, copies)
