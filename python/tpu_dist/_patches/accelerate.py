"""Lets Hugging Face Accelerate, and so Trainer, see a job of several TPU devices.

Accelerate 1.16 knows the `tpu` device but no backend for it: each rank would train alone, without a warning.
"""

import sys
from typing import Any

import torch

from tpu_dist import _environment
from tpu_dist._compat import NAME, wrap
from tpu_dist._patches.indices import OWN


def supply_backend() -> None:
    state = sys.modules["accelerate.state"]

    @wrap(state.PartialState, "_prepare_backend")
    def prepare_backend(theirs: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = theirs(self, cpu, *args, **kwargs)
        if cpu or kind != state.DistributedType.NO or not _environment.is_set("LOCAL_RANK"):
            return backend, kind
        # A program that has chosen another group, such as the core's own, gets what it would without us.
        if torch.distributed.is_initialized() and NAME not in torch.distributed.get_backend_config():
            return backend, kind
        # Accelerate would look for a CUDA device.
        self.device = OWN
        # Of Accelerate's kinds, this one means no more than "an accelerator for each process".
        return NAME, state.DistributedType.MULTI_GPU


def launch_on_every_device() -> None:
    @wrap(sys.modules["accelerate.commands.launch"], "get_distributed_backend")
    def backend_of(theirs: Any, device_type: str | None) -> Any:
        return NAME if device_type == "tpu" else theirs(device_type)
