"""How a patch gives the device a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpu_dist._compat import Library
from tpu_dist._core import seams

REVISION = 2
"""Part of the key of `torch.compile`'s cache. Raise it when a kernel that we supply changes."""

library = Library("aten", "IMPL")


def supply(kernels: dict[str, Callable[..., Any]]) -> str | None:
    """Registers operators of `aten` for the device, unless the core has them."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    missing = {name: kernel for name, kernel in kernels.items() if not has(f"aten::{name}", "PrivateUse1")}
    for name, kernel in missing.items():
        library.impl(name, kernel, "PrivateUse1")
    return None if missing else "torch-tpu has a kernel"


def override(*names: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces the core's kernels for operators of `aten`, with a function that is given the core's first.

    That one runs under the GIL, which transfers need. So it must not be one that waits for the device.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        for name in names:
            cores = torch.library.get_kernel(f"aten::{name}", "PrivateUse1").call_boxed

            def kernel(keys: Any, *args: Any, _cores: Any = cores, **kwargs: Any) -> Any:
                return wrapper(functools.partial(_cores, keys), *args, **kwargs)

            library.impl(name, kernel, "PrivateUse1", with_keyset=True, allow_override=True)

    return install


def in_one_launch(function: Callable[..., Any], *args: Any, also: Sequence[torch.Tensor] = ()) -> Any:
    """Has the core fuse what `function` does, which gives a tuple of tensors and `also` writes some. So its
    intermediate results never reach the device's memory."""
    if seams.modes._get_eager_mode() != seams.modes.DEFER_NEVER:
        return function(*args)
    seams.modes._push_eager_mode(seams.modes.DEFER_AND_FUSE)
    try:
        results = function(*args)
    finally:
        seams.modes._pop_eager_mode()
    seams.sync.synchronize([*results, *also], wait=False)
    return results


def into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Writes an operator's `out` argument."""
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
