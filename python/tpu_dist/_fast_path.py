"""Has torch's methods offer each call to the extension's fast path first, which takes it or declines."""

import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from tpu_dist import _backlog, _callbacks, _compat, _threads
from tpu_dist._native import FastPath, Method
from tpu_dist._regions import state

if TYPE_CHECKING:
    from tpu_dist._backend import Backend

_METHODS = {
    "allreduce": Method.AllReduce,
    "allreduce_coalesced": Method.AllReduce,
    "broadcast": Method.Broadcast,
    "all_gather_single": Method.AllGather,
    "all_gather_single_coalesced": Method.AllGather,
    "reduce_scatter_single": Method.ReduceScatter,
    "reduce_scatter_single_coalesced": Method.ReduceScatter,
    "all_to_all_single": Method.AllToAll,
}

unlabelled: list["Backend"] = []
"""The backends whose groups torch may have yet to describe."""
_backends: dict[dist.ProcessGroup, "Backend"] = {}
"""For the groups whose calls need not go through the dispatcher."""
_hooked: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_usual_keys = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.ADInplaceOrView)

path = FastPath(
    types.SimpleNamespace(
        tensor_types=[torch.Tensor, torch.nn.Parameter],
        reduce_ops=[_compat.OP_NAMES.get(value) for value in range(max(_compat.OP_NAMES) + 1)],
        no_timeout=timedelta(0),
        included_keys=torch._C._dispatch_tls_local_include_set,
        usual_keys=_usual_keys.raw_repr(),
        profiler=profiler,
        registers_work=c10d._allow_inflight_collective_as_graph_input,
        thread_id=threading.get_ident,
        main_thread=_threads.MAIN,
        is_in_backward=_threads.is_in_main_backward,
        state=state,
        unfinished_steps=_callbacks.unfinished,
        backlog=_backlog.pending,
        unlabelled=unlabelled,
        modules=sys.modules,
    )
)


def admit(backend: "Backend", group: dist.ProcessGroup) -> None:
    """Lets the group's calls past the dispatcher, for the devices on which no wrapper stands between the two."""
    if type(group) is dist.ProcessGroup and group not in _hooked:
        served = {device.type for device in group._device_types if group._get_backend(device) is backend}
        backend.serves_cpu, backend.serves_tpu = "cpu" in served, "tpu" in served
        _backends[group] = backend


def forget(backend: "Backend") -> None:
    for group in [group for group, its in list(_backends.items()) if its is backend]:
        _backends.pop(group, None)


def _before_dispatcher(torchs: Callable[..., Any], method: Method) -> Callable[..., Any]:
    @functools.wraps(torchs)
    def offer(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        backend = _backends.get(group)
        if backend is None or kwargs or (made := path.call(backend, method, args, False)) is NotImplemented:
            return torchs(group, *args, **kwargs)
        return made

    _compat.never_trace(offer)
    return offer


def _after_dispatcher(general: Callable[..., Any], method: Method) -> Callable[..., Any]:
    def offer(backend: "Backend", *args: Any) -> Any:
        made = path.call(backend, method, args, True)
        return general(backend, *args) if made is NotImplemented else made

    return offer


def on_backend(cls: type["Backend"]) -> type["Backend"]:
    """For the callers in C++, such as DDP's reducer and the functional collectives."""
    for name, method in _METHODS.items():
        setattr(cls, name, _after_dispatcher(getattr(cls, name), method))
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
    for name, method in _METHODS.items():
        setattr(dist.ProcessGroup, name, _before_dispatcher(getattr(dist.ProcessGroup, name), method))
