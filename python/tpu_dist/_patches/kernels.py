"""How a patch gives the device a kernel."""

from collections.abc import Callable
from typing import Any

import torch

REVISION = 2
"""Part of the key of `torch.compile`'s cache. Raise it when a kernel that we supply changes."""

library = torch.library.Library("aten", "IMPL")


def supply(kernels: dict[str, Callable[..., Any]]) -> str | None:
    """Registers operators of `aten` for the device, unless the core has them."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    missing = {name: kernel for name, kernel in kernels.items() if not has(f"aten::{name}", "PrivateUse1")}
    for name, kernel in missing.items():
        library.impl(name, kernel, "PrivateUse1")
    return None if missing else "torch-tpu has a kernel"


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
