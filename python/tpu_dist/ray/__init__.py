"""Ray actors as the ranks of a tpu_dist job. Importing this does not import torch.

`tpu_dist.ray.train` has the config for Ray Train, and `tpu_dist.ray.collective` the backend for
`ray.util.collective`.
"""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError('tpu_dist.ray needs Ray: pip install "tpu-dist[ray]"', name="ray")

from tpu_dist.ray._group import SliceGroup
from tpu_dist.ray._join import join, virtual_runtime_env

__all__ = ["SliceGroup", "join", "virtual_runtime_env"]
