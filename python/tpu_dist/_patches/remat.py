"""torch_remat's placeholders: tensors with a shape and no data, for results that it does not recompute.

A model takes views of them, and the core cannot make a view of a tensor with no buffer.
"""

import sys
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tpu_dist._compat import wrap
from tpu_dist._patches.indices import OWN


class _Placeholder(torch.Tensor):
    shape_only: torch.Tensor
    message: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor, message: str) -> Self:
        """`like` is on the meta device. `message` is the error for whoever wants the data."""
        layout = (like.shape, like.stride(), like.storage_offset())
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=OWN)
        self.shape_only, self.message = like, message
        # torch_remat knows a placeholder by this.
        torch._C._set_storage_data_ptr_access_error_msg(self.untyped_storage()._cdata, message)
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        message = next(leaf.message for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        args, kwargs = tree_map_only(cls, lambda leaf: leaf.shape_only, (args, kwargs or {}))
        name = operator.overloadpacket.__name__
        if operator.is_view or name == "_unsafe_view":
            return tree_map_only(torch.Tensor, lambda view: cls(view, message), operator(*args, **kwargs))
        if name.endswith("_like") or name.startswith("new_"):
            return operator(*args, **kwargs | {"device": kwargs.get("device") or OWN})
        raise RuntimeError(message)


def allow_views() -> None:
    @wrap(sys.modules["torch_remat._placeholder"], "_make_placeholder_tensor")
    def make(theirs: Any, metadata: Any, message: str, *, requires_grad: bool = False) -> Any:
        if metadata.device.type != "tpu":
            return theirs(metadata, message, requires_grad=requires_grad)
        room = torch.empty(
            metadata.storage_nbytes // metadata.dtype.itemsize, dtype=metadata.dtype, device="meta"
        )
        return _Placeholder(room.as_strided(metadata.shape, metadata.stride), message).requires_grad_(
            requires_grad
        )
