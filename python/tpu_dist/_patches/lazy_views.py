"""Views with a lazy conjugation or negation, which torch would otherwise lose on their way to a backend."""

from typing import Any

import torch
import torch.distributed as dist
from torch._library.utils import lookup_op

from tpu_dist import _compat, _native

_collectives = _compat.Library("c10d", "IMPL")
_functional = _compat.Library("_c10d_functional", "IMPL")
_aten = _compat.Library("aten", "IMPL")


def _tensors(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(leaf)]


def _pass_to_us(name: str, key: str) -> None:
    operator = lookup_op(name)
    names = [argument.name for argument in operator._schema.arguments]
    if "process_group" not in names:
        return
    copying, bit = torch.library.get_kernel(name, key), getattr(torch.DispatchKey, key)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        group = dist.ProcessGroup.unbox(args[names.index("process_group")])
        if group._get_backend(_tensors(args)[0].device).name() != _compat.NAME:
            return copying.call_boxed(keys, *args, **kwargs)
        return operator.redispatch(keys.remove(bit), *args, **kwargs)

    _collectives.impl(operator, kernel, key, with_keyset=True)


def _check_before_copying(name: str) -> None:
    copying = torch.library.get_kernel(name, "Negative")

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        for tensor in _tensors((args, kwargs)):
            if tensor.device.type == "tpu":
                # It refuses a negative view, whose copy would be wrong.
                _native.needs_staging(tensor)
        return copying.call_boxed(keys, *args, **kwargs)

    _functional.impl(name, kernel, "Negative", with_keyset=True)


def pass_views_on() -> None:
    """torch hands a backend a resolved copy of such a view, and drops the copy with the result in it."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            _pass_to_us(name, "Conjugate")
            _pass_to_us(name, "Negative")
        elif name.startswith("_c10d_functional::"):
            _check_before_copying(name)


def refuse_real_views() -> None:
    """`torch.distributed` takes a complex tensor's real view. Every other device refuses a conjugated one."""

    def view_as_real(tensor: torch.Tensor) -> torch.Tensor:
        raise RuntimeError(
            "view_as_real doesn't work on unresolved conjugated tensors. Pass tensor.resolve_conj(), "
            "which is a copy"
        )

    _aten.impl("view_as_real", view_as_real, "Conjugate", allow_override=True)
