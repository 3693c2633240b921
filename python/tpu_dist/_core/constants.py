"""Turns a graph's scalar constants into inputs, so that ranks which differ only in those hold the same graph.

Every constant of a kind is lifted, equal on the ranks or not, so that all ranks lift the same ones. Nothing
that decides a shape is lifted. Of slices, only those are that could be one member's share of a tensor.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from tpu_dist._tensors import storage_id

_aten = torch.ops.aten
_ARITHMETIC = {
    getattr(_aten, name) for name in ("add", "sub", "rsub", "mul", "div", "remainder", "fmod", "floor_divide")
}
_COMPARISONS = {
    getattr(_aten, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "clamp_min", "clamp_max")
}
_FILLS = {_aten.scalar_tensor: 0, _aten.full: 1, _aten.full_like: 1, _aten.fill: 1, _aten.new_full: 2}
"""Each with the place of its value."""

_Lifted = tuple[Callable[..., torch.Tensor], tuple[Any, ...], Any, torch.dtype]
"""A function, its arguments but for the last, and the value and dtype of that one."""


def _compute(op: Any, x: torch.Tensor, kwargs: Any, dtype: torch.dtype, scalar: torch.Tensor) -> Any:
    return op(x.to(scalar.dtype), scalar, **kwargs).to(dtype)


def _fill(shape: list[int], scalar: torch.Tensor) -> torch.Tensor:
    return scalar.expand(shape).contiguous()


def _count(length: int, step: int, start: torch.Tensor) -> torch.Tensor:
    return torch.arange(length, dtype=start.dtype, device=start.device) * step + start


def _share(x: torch.Tensor, dim: int, parts: int, shape: list[int], index: torch.Tensor) -> Any:
    return x.unflatten(dim, (parts, x.size(dim) // parts)).index_select(dim, index.view(1)).reshape(shape)


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, scalar: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, scalar, x)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _value(node: Any) -> torch.Tensor | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value if isinstance(value, torch.Tensor) and not value.is_cpu else None


def _lift_number(node: fx.Node, packet: Any, result: torch.Tensor) -> _Lifted | None:
    args: Any = node.args
    if packet in _FILLS and _is_number(args[_FILLS[packet]]):
        return _fill, (list(result.shape),), args[_FILLS[packet]], result.dtype
    if packet is _aten.masked_fill and _is_number(args[2]):
        return _masked_fill, args[:2], args[2], result.dtype
    if packet is _aten.arange and len(args) > 1 and all(isinstance(each, int) for each in args):
        is_exact = not result.is_floating_point()
        return (_count, (len(result), *(args[2:] or [1])), args[0], result.dtype) if is_exact else None
    if packet not in _ARITHMETIC | _COMPARISONS or len(args) != 2 or not _is_number(args[1]):
        return None
    if (x := _value(args[0])) is None:
        return None
    dtype = result.dtype if packet in _ARITHMETIC else torch.result_type(x, args[1])
    # As in torch, arithmetic on narrow floats does not round the scalar.
    if packet in _ARITHMETIC and dtype.is_floating_point and dtype.itemsize < 4:
        dtype = torch.float32
    op = packet.default if packet is _aten.floor_divide else packet.Tensor
    op = packet.Tensor_mode if "rounding_mode" in node.kwargs else op
    return _compute, (op, args[0], dict(node.kwargs), result.dtype), args[1], dtype


def _lift_share(node: fx.Node, packet: Any, result: torch.Tensor, sizes: Collection[int]) -> _Lifted | None:
    args: Any = node.args
    if node.target is operator.getitem:
        split, start = args[0], args[1]
        is_alone = sum(bool(user.users) for user in split.users) == 1
        if getattr(split.target, "overloadpacket", None) is not _aten.split or not is_alone:
            return None
        source, length, dim = (*split.args, 0)[:3]
        start *= length
    elif packet is _aten.select:
        (source, dim, start), length = args, 1
    elif packet is _aten.slice and len(args) in (3, 4):
        source, dim, start, length = args[0], args[1], args[2] or 0, result.size(args[1])
    else:
        return None
    if (
        (x := _value(source)) is None
        or not length
        or x.size(dim) % length
        or x.size(dim) // length not in sizes
    ):
        return None
    index, offset = divmod(slice(start, None).indices(x.size(dim))[0], length)
    fixed = source, dim % x.dim(), x.size(dim) // length, list(result.shape)
    return None if offset else (_share, fixed, index, torch.int32)


def _needs_views(graph: fx.Graph) -> bool:
    """Whether a copy in place of a slice could change the result."""
    inputs = set(graph.find_nodes(op="placeholder"))
    return any(
        "as_strided" in str(node.target)
        or (
            isinstance(node.target, torch._ops.OpOverload)
            and node.target._schema.is_mutable
            and node.args[0] not in inputs
        )
        for node in graph.nodes
    )


def _as_tensor(value: Any, dtype: torch.dtype) -> torch.Tensor | None:
    try:
        tensor = torch.tensor(value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        return None
    return tensor if dtype.is_floating_point or dtype.is_complex or tensor.item() == value else None


class _Types(FakeTensorProp):
    def get_attr(self, *args: Any) -> Any:
        # A recipe keeps its constant tensors on the host, and the core puts them on the device.
        value = super().get_attr(*args)
        return torch.empty(value.shape, dtype=value.dtype, device="tpu") if torch.is_tensor(value) else value


def lift(module: fx.GraphModule, args: Sequence[Any], group_sizes: Collection[int]) -> list[torch.Tensor]:
    """Changes `module`, and gives the inputs that now follow `args`. If there are any, it no longer reads the
    numbers among `args`."""
    graph, constants = module.graph, list[torch.Tensor]()
    try:
        _Types(module, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*args)
    except RuntimeError:
        # An operator cannot tell its result's type, so the graph stays as it is.
        return []
    last = graph.find_nodes(op="placeholder")[-1] if args else None
    numbers = {node: node.meta["val"] for node in graph.nodes if _is_number(node.meta.get("val"))}
    numbers |= {node: arg for node, arg in zip(graph.nodes, args, strict=False) if _is_number(arg)}
    needs_views = _needs_views(graph)
    sizes = () if needs_views else set(group_sizes) - {1}
    outputs = {
        storage_id(value) for value in map(_value, graph.output_node().all_input_nodes) if value is not None
    }
    for node in list(graph.nodes):
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: numbers.get(arg, arg))
        packet, result = getattr(node.target, "overloadpacket", None), _value(node)
        if node.op != "call_function" or result is None or not node.users:
            continue
        if node.target in (_aten.view.default, _aten._unsafe_view.default) and not needs_views:
            # What it views may now have other strides.
            node.target = _aten.reshape.default
        # A later graph, or an operation that reads strides, would take a contiguous result for this one.
        if not result.is_contiguous() and (needs_views or storage_id(result) in outputs):
            continue
        lifted = _lift_number(node, packet, result) or _lift_share(node, packet, result, sizes)
        if lifted is None or (constant := _as_tensor(*lifted[2:])) is None:
            continue
        with graph.inserting_after(last) if last else graph.inserting_before(next(iter(graph.nodes))):
            last = graph.placeholder(f"constant_{len(constants)}")
        node.target, node.args, node.kwargs = lifted[0], (*lifted[1], last), {}
        constants.append(constant)
    for node in reversed(graph.nodes):
        if not node.users and (
            node.target is operator.getitem or (node in numbers and node.op != "placeholder")
        ):
            graph.erase_node(node)
    module.recompile()
    return [constant.to("tpu") for constant in constants]


def without_numbers(args: Sequence[Any]) -> list[Any]:
    """The arguments for a lifted graph."""
    return [0 if _is_number(arg) else arg for arg in args]
