"""Ray Train's `TorchTrainer` on tpu_dist."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import torch
from ray.air._internal import device_manager
from ray.train.torch.config import TorchConfig, _TorchBackend

from tpu_dist import _environment, _native, _patches
from tpu_dist.ray import _join


@dataclass(kw_only=True)
class TpuDistConfig(TorchConfig):
    """The `torch_config` of a `TorchTrainer` with one worker for each device.

    Args:
        topology: The shape of one slice. The number of workers gives the number of slices.
        virtual: Run on a virtual slice. Give `RunConfig` `worker_runtime_env=virtual_runtime_env()` too.
        start_timeout_s: Seconds for the workers to connect. `timeout_s` is the process group's timeout.
    """

    topology: str
    virtual: bool = False
    start_timeout_s: float = 300
    backend: str | None = "tpu_dist"

    def __post_init__(self) -> None:
        _native.describe_slice(self.topology)
        if (self.backend, self.init_method) != ("tpu_dist", "env"):
            raise ValueError("TpuDistConfig sets the backend and init_method itself")

    @property
    def backend_cls(self) -> type["_TpuDistBackend"]:
        return _TpuDistBackend


def _select_device_manager() -> None:
    """Ray picks `get_device()` by the worker's resources, and a virtual slice's workers hold no TPU."""
    device_manager._torch_device_manager = device_manager.TPUTorchDeviceManager()  # type: ignore[assignment]


def _use_tpu() -> None:
    _patches.apply(_patches.RAY_TRAIN)
    node_rank = str(_environment.required("GROUP_RANK"))
    _environment.set_variables({"ACCELERATE_TORCH_DEVICE": str(torch.device("tpu")), "NODE_RANK": node_rank})


class _TpuDistBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TpuDistConfig) -> None:  # type: ignore[override]
        deadline = time.monotonic() + backend_config.start_timeout_s
        # Ray Train has ranked the workers by slice and host already, and its context must agree with torch.
        ranks = [
            functools.partial(worker_group.execute_single_async, rank) for rank in range(len(worker_group))
        ]
        _join.form(
            ranks,
            _join.find_locations(ranks, deadline),
            backend_config.topology,
            virtual=backend_config.virtual,
            init_process_group=True,
            collective_timeout=backend_config.timeout_s,
            deadline=deadline,
        )
        _join.gather([submit(_use_tpu) for submit in ranks], deadline, "select their device")
