"""`spmd_safe`, and what else a thread has promised about the calls that it is making."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.fx.traceback

from tpu_dist import _environment

ANNOTATION = "spmd_safe"
"""Marks the nodes of a compiled region. The core's own decorator uses the same key."""

P = ParamSpec("P")
R = TypeVar("R")


class _State(threading.local):
    depth = 0
    """How many eager regions the thread is in."""
    lockstep = False
    """The calls lie between the halves of a region, or belong to a compiled one."""
    tracing: dict[Any, list[list[int]]] | None = None
    """While a fused graph is traced: each of its groups' replica groups."""
    probe: list[str] | None = None
    """While a custom operator is tried out: the calls that it has attempted."""

    def refuse_probe(self, name: str) -> None:
        if self.probe is not None:
            self.probe.append(name)
            raise RuntimeError(f"{name} is not made while torch.compile looks into an operator")


state = _State()
open_in: set[int] = set()
"""The threads that are in a region. They share the core's stream with the rest."""
guard = threading.RLock()


@contextlib.contextmanager
def promised(is_promised: bool) -> Iterator[None]:
    """If so, sibling groups are in lockstep for this thread's calls in the body."""
    before, state.lockstep = state.lockstep, state.lockstep or is_promised
    try:
        yield
    finally:
        state.lockstep = before


class Region:
    """An eager region. Without a TPU there is nothing to fuse, and the same program must still run."""

    def __enter__(self) -> None:
        self._seams = sys.modules.get("tpu_dist._core.seams") if _environment.has_device() else None
        if self._seams is not None:
            self._seams.distributed.enter_spmd_safe_region()

    def __exit__(self, *_error: object) -> None:
        if self._seams is not None:
            self._seams.distributed.exit_spmd_safe_region()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        return spmd_safe(function)


@overload
def spmd_safe() -> Region: ...
@overload
def spmd_safe(function: Callable[P, R], /) -> Callable[P, R]: ...
def spmd_safe(function: Callable[P, R] | None = None, /) -> Any:
    """Marks code that is the same on every rank, so that its collectives may be fused with its compute.

    Use it as `@spmd_safe` or `with spmd_safe():`. Under `torch.compile` the ranks check the claim before the
    graph first runs. In eager mode it is a promise: a TPU hangs, or corrupts memory, if the ranks differ.
    """
    if function is None:
        return torch.fx.traceback.annotate({ANNOTATION: True}) if torch.compiler.is_compiling() else Region()

    @functools.wraps(function)
    def in_region(*args: Any, **kwargs: Any) -> Any:
        with spmd_safe():
            return function(*args, **kwargs)

    return in_region
