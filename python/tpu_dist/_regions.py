"""`spmd_safe`, and what else a thread has promised about the calls that it is making."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.fx.traceback

ANNOTATION = "spmd_safe"
"""Marks the nodes of a compiled region. The core's own decorator uses the same key."""

P = ParamSpec("P")
R = TypeVar("R")


class _State(threading.local):
    depth = 0
    """How many eager regions the thread is in."""
    lockstep = False
    """The calls are those of a split graph."""
    tracing: dict[Any, list[list[int]]] | None = None
    """While a fused graph is traced: each of its groups' replica groups."""


state = _State()


@contextlib.contextmanager
def _eager_region() -> Iterator[None]:
    # Without a TPU there is nothing to fuse, and the same program must still run.
    seams = sys.modules.get("tpu_dist._core.seams")
    if seams is None:
        yield
        return
    seams.distributed.enter_spmd_safe_region()
    try:
        yield
    finally:
        seams.distributed.exit_spmd_safe_region()


@overload
def spmd_safe() -> contextlib.AbstractContextManager[None]: ...
@overload
def spmd_safe(function: Callable[P, R], /) -> Callable[P, R]: ...
def spmd_safe(function: Callable[P, R] | None = None, /) -> Any:
    """Marks code that is the same on every rank, so that its collectives may be fused with its compute.

    Use it as `@spmd_safe` or `with spmd_safe():`. Under `torch.compile` the ranks check the claim before the
    graph first runs. In eager mode it is a promise: a TPU hangs, or corrupts memory, if the ranks differ.
    """
    if function is None:
        return (
            torch.fx.traceback.annotate({ANNOTATION: True})
            if torch.compiler.is_compiling()
            else _eager_region()
        )

    @functools.wraps(function)
    def in_region(*args: Any, **kwargs: Any) -> Any:
        with spmd_safe():
            return function(*args, **kwargs)

    return in_region
