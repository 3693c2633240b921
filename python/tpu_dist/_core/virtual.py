"""What the core needs to run on the virtual slice. None of this applies on a TPU."""

import os
from collections.abc import Callable
from typing import Any

import torch

from tpu_dist import _autoload
from tpu_dist._core import seams

_overrides: list[torch.library.Library] = []
"""An override lasts as long as its library."""


def _scan(combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A running sum or product in log(n) steps. The core's own is too new for the engine."""

    def scan(values: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or (values.dtype if values.is_floating_point() or values.is_complex() else torch.int64)
        total = values.to(dtype).to(
            torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype, copy=True
        )
        length, step = total.size(dim) if total.dim() else 1, 1
        while step < length:
            later = combine(total.narrow(dim, step, length - step), total.narrow(dim, 0, length - step))
            total, step = torch.cat([total.narrow(dim, 0, step), later], dim), 2 * step
        return total.to(dtype)

    return scan


def _override_scans() -> None:
    library = torch.library.Library("aten", "IMPL")
    _overrides.append(library)
    for name, scan in (("cumsum", _scan(torch.add)), ("cumprod", _scan(torch.mul))):

        def into(
            values: torch.Tensor, dim: int, *, dtype: Any = None, out: torch.Tensor, scan: Any = scan
        ) -> Any:
            return out.resize_(values.shape).copy_(scan(values, dim, dtype=dtype or out.dtype))

        def in_place(values: torch.Tensor, dim: int, *, dtype: Any = None, scan: Any = scan) -> Any:
            return values.copy_(scan(values, dim, dtype=dtype))

        for overload, function in ((name, scan), (f"{name}.out", into), (f"{name}_", in_place)):
            library.impl(overload, function, "PrivateUse1", allow_override=True)


def _describe_hardware() -> None:
    """The core looks for chips on the PCI bus."""
    memory = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )
    seams.hardware.get_tpu_device_count = lambda: 1
    seams.hardware.get_tpu_device_name = lambda: f"virtual TPU {os.environ['TPU_DIST_VIRTUAL']}"
    seams.hardware.get_hbm_bytes_per_device = lambda: memory


def start() -> None:
    if _autoload.is_quiet():
        seams.log_errors_only()
    _describe_hardware()
    seams.loader.load()
    # Now, while stderr is held back.
    seams.start_runtime()
    _override_scans()
    # Every attention kernel but the plain one is Mosaic.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._C._set_sdp_use_overrideable(False)
