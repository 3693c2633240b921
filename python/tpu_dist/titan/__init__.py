"""TorchTitan's own Trainer on `device="tpu"`: `adapt(config).build().train()`."""

import importlib.util

if importlib.util.find_spec("torchtitan") is None:
    raise ModuleNotFoundError(
        'tpu_dist.titan needs TorchTitan: pip install "tpu-dist[titan]"', name="torchtitan"
    )

from tpu_dist.titan._adapt import adapt
from tpu_dist.titan._attention import use_masked_attention

__all__ = ["adapt", "use_masked_attention"]
