"""Everything that works around a particular version of torch."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d as c10d

NAME = "tpu_dist"
OP_NAMES = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_probe = threading.local()
_torchs_get_future = dist.Work.get_future
_Class = TypeVar("_Class", bound=type)


def never_trace(function: Any) -> None:
    """Nor what it calls."""
    if hasattr(function, "__code__"):
        skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
        eval_frame.set_code_exec_strategy(function.__code__, skip)


def untraced(cls: _Class) -> _Class:
    """After a graph break at a collective, `torch.compile` would go on to trace the backend's own code."""
    for method in vars(cls).values():
        never_trace(method)
    return cls


class Library(torch.library.Library):
    """After a graph break at an operator, `torch.compile` would go on to trace a kernel written in Python."""

    def impl(self, name: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        never_trace(kernel)
        super().impl(name, kernel, *args, **kwargs)


def metadata_device() -> str:
    """Where the default group takes a few bytes: on the CPU, unless it serves no CPU tensors."""
    return c10d._get_object_coll_device()


def failable(settled: torch.futures.Future[Any]) -> torch.futures.Future[Any]:
    """A future that fails if `settled` is given an exception as its value.

    On 2.15, DDP crashes after `set_exception`, but not on a future whose callback raised.
    """

    def unwrap(future: torch.futures.Future[Any]) -> Any:
        value = future.value()
        if isinstance(value, Exception):
            raise value
        return value

    return settled.then(unwrap)


def answer_probe(work: dist.Work) -> bool:
    """Whether `get_future` was called only to find `work` behind its C++ holder."""
    asked = getattr(_probe, "found", None)
    if asked is not None:
        asked.append(work)
    return asked is not None


def _behind(holder: dist.Work) -> dist.Work | None:
    _probe.found = found = []  # type: ignore[var-annotated]
    try:
        _torchs_get_future(holder)
    except RuntimeError:
        pass  # Another backend's work, with no future.
    finally:
        _probe.found = None
    return found[0] if found else None


def _forward_work_method(name: str) -> None:
    original = getattr(dist.Work, name)

    def method(self: dist.Work) -> Any:
        ours = _behind(self) if type(self) is dist.Work else None
        return original(self) if ours is None else getattr(ours, name)()

    # For a subclass, pybind11 takes this for an override, and calls it unless the caller has that name.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(dist.Work, name, method)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with a function that gets the original as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        )

    return install


def by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call to one of torch's operators."""
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


class _Holding(Backend):
    def barrier(self, _options: Any) -> Any:
        return _handed.work


_holding, _no_options, _handed = _Holding(0, 1), dist.BarrierOptions(), threading.local()


def hold(work: dist.Work) -> Any:
    """`work` in the C++ holder that the dispatcher would give it. C++ code that keeps a bare one, as DDP's
    `join` does, loses its Python half and waits for ever. Only a backend's method gets such a holder."""
    _handed.work = work
    try:
        return Backend.barrier(_holding, _no_options)  # type: ignore[attr-defined]
    finally:
        _handed.work = None


def forward_work_methods() -> None:
    """The holder that C++ wraps our Work in forwards only `wait`, and a copy of the future."""
    waits = ("get_future", "synchronize", "block_current_stream")
    for name in ("is_completed", "is_success", "exception", "result", "_source_rank", *waits):
        _forward_work_method(name)


def group_named(name: str) -> dist.ProcessGroup | None:
    """torch registers a group, and describes it, only after it has made the backend."""
    try:
        return c10d._resolve_process_group(c10d.GroupName(name))
    except RuntimeError:
        return None


def name_and_size(group: Any, tag: str = "") -> tuple[str, int]:
    """Of a group in any form that a functional collective takes."""
    # This module is imported while torch itself is.
    import torch.distributed._functional_collectives as funcol

    resolved: Any = funcol._resolve_group(group, tag)
    name = resolved if isinstance(resolved, str) else resolved.group_name
    return name, c10d._get_group_size_by_name(resolved)


def premul_factor(op: dist.ReduceOp) -> float:
    """The only way to read it from Python is the op's pickled state."""
    factor: Any = op.__getstate__()[1]  # type: ignore[index]
    return float(factor)
