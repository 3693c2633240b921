"""Has every read of a `tpu` tensor let go of the GIL while it waits for the device.

The device may be waiting for another rank, and that rank for a transfer or a callback of this one, whose
threads need the GIL. Most of torch's functions let go of it. These are the rest.
"""

import contextlib
import functools
from typing import Any

import torch
from torch.utils._device import _device_constructors

from tpu_dist import _native
from tpu_dist._compat import Library, wrap
from tpu_dist._patches.methods import Method

_library = Library("aten", "IMPL")


def in_scalars() -> None:
    """torch holds the GIL as it takes a tensor for a size, an index or a number. `cpu` lets go of it."""

    def read(tensor: torch.Tensor) -> Any:
        return tensor.cpu().item()

    _library.impl("_local_scalar_dense", read, "PrivateUse1", allow_override=True)


class _List(Method):
    def call(self, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        with _native.Idle() if _is_plain_tpu(tensor) else contextlib.nullcontext():
            return self.torchs(tensor, *args, **kwargs)


def count_lists() -> None:
    """Every other read comes through `cpu` or `copy_`, which count their waits."""
    _List.install("tolist")


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def in_storages() -> None:
    """`torch.save` and pickle come this way."""

    @wrap(torch.UntypedStorage, "copy_")
    def copy(torchs: Any, target: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        def parse(src: Any = None, non_blocking: bool | None = None) -> tuple[Any, bool]:
            return src, bool(non_blocking)

        source, non_blocking = parse(*args, **kwargs)
        is_read = isinstance(source, torch.UntypedStorage) and source.device.type == "tpu"
        if not (is_read and target.device.type == "cpu" and target.nbytes() == source.nbytes()):
            return torchs(target, *args, **kwargs)
        with torch.utils._python_dispatch._disable_current_modes():
            _bytes(target).copy_(_bytes(source), non_blocking)
        return target

    @wrap(torch.UntypedStorage, "_write_file")
    def write_file(torchs: Any, storage: torch.UntypedStorage, *args: Any) -> Any:
        return torchs(storage.cpu() if storage.device.type == "tpu" else storage, *args)


def _is_plain_tpu(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.device.type == "tpu"


def in_conversions() -> None:
    torchs_numpy = torch.Tensor.numpy

    @functools.wraps(torchs_numpy)
    def numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
        if force and _is_plain_tpu(tensor):
            tensor = tensor.detach().cpu()
        return torchs_numpy(tensor, force=True) if force else torchs_numpy(tensor)

    torch.Tensor.numpy = numpy  # type: ignore[method-assign,assignment]

    # A default device applies to the functions in this cached set, and is shown the original.
    _device_constructors().add(torch.asarray)

    @wrap(torch, "asarray")
    def asarray(torchs: Any, obj: Any, **kwargs: Any) -> Any:
        if (
            _is_plain_tpu(obj)
            and str(kwargs.get("device")).startswith("cpu")
            and kwargs.get("copy") is not False
        ):
            obj = obj.cpu()
        return torchs(obj, **kwargs)
