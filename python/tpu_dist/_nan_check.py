"""`TORCH_DIST_NAN_CHECK=1`. torch's own check has no kernel for `tpu`, and tells no other rank."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tpu_dist import _compat, _native

_library: _compat.Library | None = None


def _has_nan(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    values = torch.view_as_real(tensor.data.resolve_conj()) if tensor.is_complex() else tensor.data
    return bool(values.numel() and (values.float() if values.itemsize == 1 else values).isnan().any())


def check(group: _native.Group, label: str, rank: int, name: str, inputs: Iterable[torch.Tensor]) -> None:
    """Fails the group on every member, before the call is made. `rank` is this one's in the job."""
    for tensor in filter(_has_nan, inputs):
        described = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device.type}"
        group.refuse(
            f'TORCH_DIST_NAN_CHECK: rank {rank} has a NaN in its input to {name} on group "{label}": '
            f"{described}, at {_native.call_site()}"
        )


def take_over() -> None:
    """A group with another backend beside ours keeps torch's check, for that backend's tensors."""
    torchs = c10d.NanCheckHook.attach

    def attach(group: dist.ProcessGroup) -> Any:
        global _library
        ours = {each.type: group._get_backend(each).name() == _compat.NAME for each in group._device_types}
        if ours and all(ours.values()):
            return None
        if ours.get("tpu") and _library is None:
            _library = _compat.Library("c10d", "IMPL")
            _library.impl("check_for_nan", lambda _tensor: None, "PrivateUse1")
        return torchs(group)

    c10d.NanCheckHook.attach = staticmethod(attach)  # type: ignore[method-assign, assignment]
