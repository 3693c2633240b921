"""Lets Hugging Face Accelerate, and so Trainer, see a job of several TPU devices.

Accelerate 1.16 knows the `tpu` device but no backend for it: each rank would train alone, without a warning.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from tpu_dist._compat import NAME

_MODULE = "accelerate.state"


def _teach(state: ModuleType) -> None:
    prepare_backend = state.PartialState._prepare_backend

    def prepare_tpu_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = prepare_backend(self, cpu, *args, **kwargs)
        if cpu or kind != state.DistributedType.NO or "LOCAL_RANK" not in os.environ:
            return backend, kind
        # Otherwise moving a model to the device gives it new parameters, and unties those that were shared.
        torch.__future__.set_swap_module_params_on_conversion(True)
        # A process has one device, whatever its local rank, so DDP must not be given that as an index.
        self.device = torch.device("tpu", torch.accelerator.current_device_index())
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
        # Of Accelerate's kinds, this one means no more than "an accelerator for each process".
        return NAME, state.DistributedType.MULTI_GPU

    state.PartialState._prepare_backend = prepare_tpu_backend


class _Watcher:
    def find_spec(self, name: str, _path: Sequence[str] | None, _target: Any = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_teach(module: ModuleType) -> None:
            load(module)
            _teach(module)

        spec.loader.exec_module = load_and_teach
        return spec  # type: ignore[no-any-return]


def support() -> None:
    """Acts when Accelerate is imported, if it ever is."""
    if _MODULE in sys.modules:
        _teach(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Watcher())
