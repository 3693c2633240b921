"""What TorchTitan needs on the virtual slice only. None of this applies on a TPU."""

import types
import warnings
from typing import Any


def adapt(config: Any, device_module: Any) -> None:
    from tpu_dist._core import seams

    # The engine keeps no memory statistics, and the core has no properties for a chip that it does not know.
    properties = types.SimpleNamespace(total_memory=seams.hardware.get_hbm_bytes_per_device())
    device_module.get_device_properties = lambda device=None: properties
    device_module.memory_stats = lambda device=None: {}
    device_module.reset_peak_memory_stats = lambda: None

    if config.activation_remat is not None:
        warnings.warn(
            "the virtual slice cannot recompute activations, so activation_remat is off", stacklevel=3
        )
        config.activation_remat = None
    training = config.training
    if training.mixed_precision_param != training.mixed_precision_reduce:
        warnings.warn(
            "the virtual slice cannot mix dtypes in a matmul, so training is in float32", stacklevel=3
        )
        training.mixed_precision_param = training.mixed_precision_reduce = "float32"
