"""Seeds and random operators."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from tpu_dist import _compat, _environment
from tpu_dist._core import joining, seams
from tpu_dist._patches import kernels

_seeds: list[Callable[[], None]] = []
"""The last seeding before the device's first use."""


def seed_at_first_use() -> None:
    """Seeding starts the runtime. In a DataLoader's worker or the parent of `mp.spawn` that would take
    a rank's chip, and in a child it would come before the rank is known."""
    module: Any = sys.modules["torch.tpu"]
    # torch's name for a device that is in use. Only then does activation checkpointing save its generator.
    module._initialized = False

    def put_off(method: Callable[[int], None]) -> Callable[[int], None]:
        seed_now = seams.as_torch_calls(method)

        @functools.wraps(method)
        def seed_later(seed: int) -> None:
            _seeds.clear()
            if module._initialized or seams.device_ops._is_initialized():
                seed_now(seed)
            else:
                _seeds.append(functools.partial(seed_now, seed))

        return seed_later

    @_compat.wrap(module, "_lazy_init")
    def lazy_init(cores: Callable[[], None]) -> None:
        """torch calls it once, before the first operation on the device."""
        _environment.require_libtpu()
        cores()
        joining.join_by_environment()
        module._initialized = True
        while _seeds:
            _seeds.pop()()

    module.manual_seed, module.manual_seed_all = put_off(module.manual_seed), put_off(module.manual_seed_all)


def mend_exponential() -> None:
    """The core draws in the tensor's own type, so one bf16 value in 128 is zero. Samplers divide by them."""
    cores = torch.library.get_kernel("aten::exponential_", "PrivateUse1")

    def exponential(keys: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not tensor.is_floating_point():
            return cores.call_boxed(keys, tensor, *args, **kwargs)  # type: ignore[no-any-return]
        wide = tensor.new_empty(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))
        cores.call_boxed(keys, wide, *args, **kwargs)
        return tensor.copy_(wide.clamp_min(torch.finfo(tensor.dtype).tiny))

    kernels.library.impl("exponential_", exponential, "PrivateUse1", with_keyset=True, allow_override=True)
