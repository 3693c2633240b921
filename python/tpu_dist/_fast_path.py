"""Puts the extension's fast path before torch's collectives. It takes a call, or else makes it as before."""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import profiler
from torch.distributed import distributed_c10d

from tpu_dist import _backlog, _callbacks, _compat, _native, _threads
from tpu_dist._regions import state
from tpu_dist._work import Launch

Backend = Any
"""That of `_backend.py`, which imports this module."""
_Class = TypeVar("_Class", bound=type)


class _Form(NamedTuple):
    collective: str
    takes_lists: bool
    options_class: type


_METHODS = {
    "allreduce": _Form("all_reduce", True, c10d.AllreduceOptions),
    "allreduce_coalesced": _Form("all_reduce", True, c10d.AllreduceCoalescedOptions),
    "broadcast": _Form("broadcast", True, c10d.BroadcastOptions),
    "all_gather_single": _Form("all_gather", False, c10d.AllgatherOptions),
    "all_gather_single_coalesced": _Form("all_gather", True, c10d.AllgatherOptions),
    "reduce_scatter_single": _Form("reduce_scatter", False, c10d.ReduceScatterOptions),
    "reduce_scatter_single_coalesced": _Form("reduce_scatter", True, c10d.ReduceScatterOptions),
    "all_to_all_single": _Form("all_to_all", False, c10d.AllToAllOptions),
}
_FUNCTIONS = {
    "all_reduce": ("allreduce", "tensor op"),
    "all_gather_single": ("all_gather_single", "output_tensor input_tensor"),
    "reduce_scatter_single": ("reduce_scatter_single", "output input op"),
    "all_to_all_single": ("all_to_all_single", "output input output_split_sizes input_split_sizes"),
}
"""The method that each calls, and its parameters before `group` and `async_op`."""
_OP_NAMES = [_compat.OP_NAMES.get(value) for value in range(max(_compat.OP_NAMES) + 1)]
_USUAL_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.ADInplaceOrView)

unlabelled: list[Backend] = []
"""The backends whose groups torch may have yet to describe."""
_backends: dict[dist.ProcessGroup, Backend] = {}
"""For the groups whose calls need not go through the dispatcher."""
_hooked: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def _make_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    guards: Any = TensorGuards
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def _includes_other_keys() -> bool:
    """Every transform and tracer includes a dispatch key for its thread."""
    return bool((torch._C._dispatch_tls_local_include_set() - _USUAL_KEYS).raw_repr())


path = _native.FastPath(
    types.SimpleNamespace(
        tensor_types=[torch.Tensor, torch.nn.Parameter],
        make_guard=_make_guard,
        count_dispatch_modes=torch._C._len_torch_dispatch_stack,
        includes_other_keys=_includes_other_keys,
        registers_work=c10d._allow_inflight_collective_as_graph_input,
        profiler=profiler,
        main_thread=_threads.MAIN,
        is_in_backward=_threads.is_in_main_backward,
        state=state,
        unfinished_steps=_callbacks.unfinished,
        backlog=_backlog.pending,
        unlabelled=unlabelled,
        modules=sys.modules,
        launch=Launch,
        hold=_compat.hold,
    )
)


def admit(backend: Backend, group: dist.ProcessGroup) -> None:
    """Lets the group's calls past the dispatcher, on the devices where no wrapper stands before `backend`."""
    if type(group) is dist.ProcessGroup and group not in _hooked:
        served = {device.type for device in group._device_types if group._get_backend(device) is backend}
        backend.serves_cpu, backend.serves_tpu = "cpu" in served, "tpu" in served
        _backends[group] = backend


def forget(backend: Backend) -> None:
    for group in [group for group, its in list(_backends.items()) if its is backend]:
        _backends.pop(group, None)


def _untraced(method: _native.Method) -> Callable[..., Any]:
    """pybind11 takes only a Python function for an override, and only one can keep `torch.compile` out."""

    def offer(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    _compat.never_trace(offer)
    return offer


@_compat.untraced
class _Choice:
    """A method of `ProcessGroup`: ours on the groups that have been admitted, and otherwise torch's own."""

    def __init__(self, name: str) -> None:
        self._torchs = vars(dist.ProcessGroup)[name]
        method = _native.Method(path, _METHODS[name], getattr(dist.ProcessGroup, name), _backends, _OP_NAMES)
        self._ours = _untraced(method)

    def __get__(self, group: dist.ProcessGroup | None, owner: type | None = None) -> Any:
        is_ours = type(group) is dist.ProcessGroup and group in _backends
        return (self._ours if is_ours else self._torchs).__get__(group, owner)


def on_backend(cls: _Class) -> _Class:
    """For the callers in C++, such as DDP's reducer and the functional collectives."""
    for name, form in _METHODS.items():
        setattr(cls, name, _untraced(_native.Method(path, form, getattr(cls, name), None, _OP_NAMES)))
    return cls


def _noting_hook(add: Callable[..., Any]) -> Callable[..., Any]:
    """A group's hooks run in the dispatcher's kernels, and nothing says whether it has any."""

    @functools.wraps(add)
    def noting(*args: Any, **kwargs: Any) -> Any:
        for group in (each for each in (*args, *kwargs.values()) if isinstance(each, dist.ProcessGroup)):
            _hooked.add(group)
            _backends.pop(group, None)
        return add(*args, **kwargs)

    return noting


def on_groups() -> None:
    for name in ("register_pre_hook", "register_post_hook"):
        setattr(dist.ProcessGroup, name, _noting_hook(getattr(dist.ProcessGroup, name)))
    for hook in (c10d.FlightRecorderHook, c10d.NanCheckHook):
        hook.attach = staticmethod(_noting_hook(hook.attach))  # type: ignore[method-assign]
    for name in _METHODS:
        setattr(dist.ProcessGroup, name, _Choice(name))


def on_functions() -> None:
    """Each is a wrapper that logs errors, around its body. Programs have imported the wrapper by now, and
    `torch.compile` knows it by its identity, so it stays and gets another body."""
    world = distributed_c10d._world
    members = dist.ReduceOp.RedOpType.__members__.keys() - {"PREMUL_SUM"}
    for name, (method, own) in _FUNCTIONS.items():
        wrapper, parameters = getattr(distributed_c10d, name), [*own.split(), "group", "async_op"]
        body = wrapper.__wrapped__
        (cell,) = (cell for cell in wrapper.__closure__ if cell.cell_contents is body)
        if list(inspect.signature(body).parameters) != parameters:
            raise TypeError(f"{name} has other parameters than {', '.join(parameters)}")
        if not isinstance(vars(dist.ProcessGroup)[method], _Choice):
            raise TypeError(f"ProcessGroup.{method} has no fast path")
        around = types.SimpleNamespace(
            parameters=list(map(sys.intern, parameters)),
            globals=vars(distributed_c10d),
            world=world,
            coalescing=world.pg_coalesce_state,
            has_torch_function=torch._C._has_torch_function_unary,
            methods=vars(dist.ProcessGroup),
            method_name=method,
            method=vars(dist.ProcessGroup)[method],
            reduce_ops=[(getattr(dist.ReduceOp, member), member.lower()) for member in members],
            backends=_backends,
        )
        # After a graph break, `torch.compile` would go on to trace our code. All wrappers share their code.
        wrapper.__code__ = wrapper.__code__.replace()
        _compat.never_trace(wrapper)
        cell.cell_contents = functools.update_wrapper(
            _native.Function(path, _METHODS[method].collective, body, around), body
        )
