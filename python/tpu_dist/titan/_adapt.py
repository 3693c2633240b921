"""What TorchTitan needs on every TPU."""

import sys
from typing import Any

import torch
from torchtitan.trainer import Trainer

from tpu_dist import _autoload
from tpu_dist.titan import _mesh, _virtual
from tpu_dist.titan._attention import use_masked_attention


class _TpuModule:
    """`torch.tpu` as TorchTitan expects it. torch-tpu refuses these, and points to `torch.accelerator`."""

    current_device = staticmethod(torch.accelerator.current_device_index)
    device_count = staticmethod(torch.accelerator.device_count)
    empty_cache = staticmethod(torch.accelerator.empty_cache)
    memory_stats = staticmethod(torch.accelerator.memory_stats)
    reset_peak_memory_stats = staticmethod(torch.accelerator.reset_peak_memory_stats)
    set_device = staticmethod(torch.accelerator.set_device_index)
    synchronize = staticmethod(torch.accelerator.synchronize)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module("tpu"), name)


def select_device(device_type: str, device_module: Any) -> None:
    """TorchTitan picks its device on import, and several of its modules keep a copy of the choice."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            for attribute, value in (("device_type", device_type), ("device_module", device_module)):
                if attribute in vars(module):
                    setattr(module, attribute, value)


def adapt(config: Trainer.Config) -> Trainer.Config:
    """Points this process's TorchTitan at the TPU, changes `config` to suit, and returns it."""
    if not isinstance(config, Trainer.Config):
        raise TypeError(f"adapt takes a torchtitan Trainer.Config, not {type(config).__qualname__}")
    if not _autoload.has_device():
        raise RuntimeError(
            "there is no tpu device: run under tpurun on a TPU, or under `tpurun --virtual SLICE`"
        )
    if config.parallelism.context_parallel_degree > 1:
        raise ValueError("context parallelism needs TorchTitan's flex attention, which does not run on a TPU")
    device_module = _TpuModule()
    select_device("tpu", device_module)
    _mesh.install()
    use_masked_attention(config.model)
    # These regions are compiled with Inductor, and graphs are captured with CUDA.
    config.model.local_compile_regions = []
    config.training.disable_cuda_graphs = True
    config.optim.enable_cuda_graph = False
    if _autoload.is_virtual():
        _virtual.adapt(config, device_module)
    return config
