"""Copies and casts, where the core does three things that no other device does.

It copies the source's `.grad` over the target's. So it is given a source with none.

It ignores a lazy negation, as in `z.conj().imag`, and most lazy conjugations.

With `non_blocking`, it hands the runtime a bare host address. A result that is dropped corrupts the heap, a
copy back to the device does not wait for the copy to the host, and a source is read after the call has
returned, which CUDA does only with pinned memory. So every copy but one from pinned memory waits.
"""

import contextlib
from typing import Any

import numpy
import torch
from torch import Tensor

from tpu_dist import _native
from tpu_dist._patches import kernels
from tpu_dist._patches.methods import Method

_CASTS = ("bfloat16", "half", "float", "double", "cfloat", "type_as")
_NOT_PLAIN = (torch.DispatchKey.Python, torch.DispatchKey.NestedTensor, torch.DispatchKey.FuncTorchBatched)


def _must_wait(source: Tensor, target: str) -> bool:
    if source.is_cpu:
        # A subclass need not know whether it is pinned.
        return target == "tpu" and not (_is_plain(source) and source.is_pinned())
    return target == "cpu" and source.device.type == "tpu"


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not any(map(torch._C._dispatch_keys(tensor).has, _NOT_PLAIN))


def _bare(source: Tensor) -> Tensor:
    """Below autograd. To ask for the `.grad` of a tensor that is not a leaf would warn."""
    return source.data if source.requires_grad or source.grad is not None else source


def _stored(view: Tensor) -> Tensor:
    """Without its lazy conjugation or negation."""
    stored = view.data
    torch._C._set_conj(stored, False)
    torch._C._set_neg(stored, False)
    return stored


def mend_copies() -> None:
    cores = torch.library.get_kernel("aten::copy_", "PrivateUse1").call_boxed

    def copy(keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, Tensor):
            # The dispatcher unwraps a number.
            source = torch.from_numpy(numpy.array(source))
        if source.is_neg() or source.is_conj() or target.is_neg() or target.is_conj():
            values = _stored(source)
            values = values.conj_physical() if source.is_conj() != target.is_conj() else values
            _stored(target).copy_(-values if source.is_neg() != target.is_neg() else values)
            return target
        if not (source.is_cpu or target.is_cpu):
            return cores(keys, target, _bare(source))
        # The same copy. But it may wait for the device, and `cores` would hold the GIL meanwhile.
        non_blocking = non_blocking and not _must_wait(source, target.device.type)
        with _native.Idle() if target.is_cpu else contextlib.nullcontext():
            torch.ops.aten._copy_from.default.redispatch(keys, _bare(source), target, non_blocking)
        return target

    kernels.library.impl("copy_", copy, "PrivateUse1", with_keyset=True, allow_override=True)

    @kernels.override("_foreach_copy_")
    def copy_each(
        cores: Any, targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False
    ) -> None:
        if len(targets) != len(sources) or not any(each.is_cpu for each in (*targets, *sources)):
            cores(targets, [_bare(source) for source in sources])
            return
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)


class _Cast(Method):
    def call(self, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _has_gradient(tensor):
            return self.torchs(tensor, *args, **kwargs)
        view = tensor.view_as(tensor)
        result = self.torchs(view, *args, **kwargs)
        return tensor if result is view else result


def _has_gradient(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None and _is_plain(tensor)


class _Read(_Cast):
    """Counts the wait for the device, which shows whether the rank has time to spare."""

    def call(self, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(tensor) is not Tensor or tensor.is_cpu or (args and isinstance(args[0], torch.dtype)):
            return super().call(tensor, args, kwargs)
        with _native.Idle():
            return super().call(tensor, args, kwargs)


class _Move(_Read):
    def call(self, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 or "non_blocking" in kwargs:
            args, kwargs = _waiting_if_needed(tensor, args, kwargs)
        return super().call(tensor, args, kwargs)


def _device_type(target: Any) -> str:
    """Of what `to` or `type` takes. Nothing if it names no device."""
    if isinstance(target, Tensor):
        return target.device.type
    if isinstance(target, type | str) and "Tensor" in str(target):
        return "tpu" if ".tpu." in str(target) else "cpu"
    return torch.device(target).type if isinstance(target, str | int | torch.device) else ""


def _waiting_if_needed(tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    # In each form of the call, it is the first flag.
    place = next((place for place, each in enumerate(args) if isinstance(each, bool)), None)
    target = args[0] if args else kwargs.get("device", kwargs.get("tensor", kwargs.get("dtype")))
    is_asked = kwargs.get("non_blocking") if place is None else args[place]
    if not (is_asked and _must_wait(tensor, _device_type(target))):
        return args, kwargs
    if place is None:
        return args, kwargs | {"non_blocking": False}
    return (*args[:place], False, *args[place + 1 :]), kwargs


def mend_conversions() -> None:
    """The methods, not their kernel: one in Python would slow every cast that autocast makes."""
    for name in _CASTS:
        _Cast.install(name)
    _Read.install("cpu")
    for name in ("to", "type"):
        _Move.install(name)
