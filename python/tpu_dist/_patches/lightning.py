"""Lets Lightning's Fabric and Trainer use the `tpu` device.

To Lightning 2.6 a TPU means torch_xla. Without that, `accelerator="auto"` would train on the CPU.
"""

import functools
import importlib.util
import sys
from typing import Any

import torch

from tpu_dist import _environment
from tpu_dist._compat import wrap
from tpu_dist._patches.indices import OWN, host_devices


def _local_world_size() -> int:
    """torch's own count is 1 once the runtime has started."""
    return _environment.number("LOCAL_WORLD_SIZE") or host_devices()


def _accelerator(base: type) -> Any:
    class TpuAccelerator(base):  # type: ignore[misc]
        def setup_device(self, device: torch.device) -> None:
            """A process has one device."""

        def teardown(self) -> None:
            """The runtime lasts as long as the process."""

        def get_device_stats(self, device: torch.device) -> dict[str, Any]:
            return dict(torch.accelerator.memory_stats())

        @staticmethod
        def parse_devices(devices: int | str | list[int]) -> int:
            if isinstance(devices, str):
                devices = (
                    [int(index) for index in devices.split(",") if index] if "," in devices else int(devices)
                )
            if devices == -1:
                return _local_world_size()
            return devices if isinstance(devices, int) else len(devices)

        @staticmethod
        def get_parallel_devices(devices: int) -> list[torch.device]:
            return [OWN] * devices

        @staticmethod
        def auto_device_count() -> int:
            return _local_world_size()

        @staticmethod
        def is_available() -> bool:
            return True

        @staticmethod
        def name() -> str:
            return "tpu"

        def __reduce__(self) -> tuple[Any, ...]:
            return _accelerator, (base,)

    return TpuAccelerator()


def _teach(package: str, connector: Any, ddp_device_ids: str) -> None:
    """`connector` turns the user's arguments into an accelerator, a strategy and a precision."""
    accelerators, strategies, plugins = (
        importlib.import_module(f"{package}.{part}") for part in ("accelerators", "strategies", "plugins")
    )

    def is_ours(self: Any) -> bool:
        return type(self._accelerator_flag).__module__ == __name__

    @wrap(connector, "_check_config_and_set_final_flags")
    def read_arguments(theirs: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        theirs(self, *args, **kwargs)
        if self._accelerator_flag in ("auto", "tpu"):
            self._accelerator_flag = _accelerator(accelerators.Accelerator)

    @wrap(connector, "_choose_strategy")
    def choose_strategy(theirs: Any, self: Any) -> Any:
        strategy = theirs(self)
        is_single = isinstance(strategy, strategies.SingleDeviceStrategy)
        return strategies.SingleDeviceStrategy(device=OWN) if is_ours(self) and is_single else strategy

    @wrap(connector, "_check_strategy_and_fallback")
    def check_strategy(theirs: Any, self: Any) -> None:
        # It allows FSDP only on a GPU.
        accelerator, self._accelerator_flag = (
            self._accelerator_flag,
            "gpu" if is_ours(self) else self._accelerator_flag,
        )
        try:
            theirs(self)
        finally:
            self._accelerator_flag = accelerator

    @wrap(connector, "_check_and_init_precision")
    def choose_precision(theirs: Any, self: Any) -> Any:
        precision = theirs(self)
        # Both would ask for CUDA's autocast.
        if is_ours(self) and isinstance(precision, plugins.MixedPrecision) and precision.device == "cuda":
            return plugins.MixedPrecision(precision.precision, "tpu")
        if is_ours(self) and isinstance(precision, plugins.FSDPPrecision) and "mixed" in precision.precision:
            dtype = torch.bfloat16 if precision.precision == "bf16-mixed" else torch.float16
            precision.forward_context = functools.partial(torch.autocast, "tpu", dtype)
        return precision

    @wrap(strategies.DDPStrategy, ddp_device_ids)
    def device_ids(theirs: Any, self: Any) -> Any:
        # With ids it would make a CUDA stream.
        return None if self.root_device.type == "tpu" else theirs(self)


def support(name: str) -> str | None:
    """`name` is a module that holds a connector."""
    if importlib.util.find_spec("torch_xla") is not None:
        return "torch_xla is installed"
    module = sys.modules[name]
    if hasattr(module, "_AcceleratorConnector"):
        _teach(name.partition(".trainer")[0], module._AcceleratorConnector, "determine_ddp_device_ids")
    else:
        _teach(name.removesuffix(".connector"), module._Connector, "_determine_ddp_device_ids")
    return None
