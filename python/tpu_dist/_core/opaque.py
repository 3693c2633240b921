"""The nodes of a compiled graph that must run eagerly, between its pieces, though they are no collectives.

The core compiles a graph by calling each operator once, on placeholders. A collective inside a custom
operator would be made then and never again, unchecked.
"""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tpu_dist._core import seams
from tpu_dist._core.recipes import describe
from tpu_dist._regions import state
from tpu_dist._tensors import span_of

_KNOWN = {"aten", "prims", "profiler", "c10d", "_c10d_functional", "_dtensor", "tpu", "tpu_dist"}
"""The namespaces whose operators hide no collective."""


def run_eagerly(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def _is_custom(node: fx.Node) -> bool:
    # An operator that writes to its arguments comes wrapped.
    is_wrapper = isinstance(node.target, torch._ops.HigherOrderOperator) and node.args
    operator = node.args[0] if is_wrapper else node.target
    return isinstance(operator, torch._ops.OpOverload) and operator.namespace not in _KNOWN


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def _stand_in(node: fx.Node) -> Any:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    shape, strides = ([_hint(size) for size in sizes] for sizes in (value.shape, value.stride()))
    if value.is_cpu:
        return torch.zeros(shape, dtype=value.dtype, device="cpu")
    if value.is_contiguous():
        return seams.mlir.placeholder(shape, value.dtype)
    return seams.mlir.placeholder([span_of(shape, strides)], value.dtype).as_strided(shape, strides)


def _signature(node: fx.Node) -> str:
    types = fx.node.map_arg((node.args, node.kwargs), lambda arg: repr(arg.meta.get("val")))
    return f"{node.target}{describe(types)}"


def _is_untraceable(node: fx.Node) -> bool:
    """Calls the operator as the core is about to, and sees whether it reaches a group of ours, or fails."""
    seams.modes._push_eager_mode(seams.modes.INTERNAL_COMPILE_FX_GRAPH)
    state.tracing, state.probe = {}, (calls := list[str]())
    try:
        with unset_fake_temporarily(), torch.no_grad():
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), _stand_in)
            run_eagerly(node.target, *args, **kwargs)
    except Exception:
        # It may read a value, as no placeholder lets it, before it makes a call.
        return True
    finally:
        state.tracing = state.probe = None
        seams.modes._pop_eager_mode()
    return bool(calls)


def set_apart(module: fx.GraphModule) -> None:
    """Wraps those nodes in `run_eagerly`."""
    graph, answers, apart = module.graph, dict[str, bool](), []
    for node in list(graph.nodes):
        if (
            node.target is torch.ops._c10d_functional.wait_tensor.default
            and node.all_input_nodes[0].op == "placeholder"
        ):
            # A checkpoint has saved a collective's result, and left the wait to the backward graph.
            graph.find_nodes(op="placeholder")[-1].append(node)
            apart.append(node)
        elif _is_custom(node):
            if (signature := _signature(node)) not in answers:
                answers[signature] = _is_untraceable(node)
            apart += [node] * answers[signature]
    for node in apart:
        node.target, node.args = run_eagerly, (node.target, *node.args)
    if apart:
        module.recompile()
