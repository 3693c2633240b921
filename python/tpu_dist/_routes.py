"""Takes a call on `tpu` tensors through the extension, and writes its results."""

import contextlib
from collections.abc import Sequence
from threading import get_ident
from types import TracebackType
from typing import TYPE_CHECKING

import torch
from torch.autograd import profiler

from tpu_dist import _native, _threads
from tpu_dist._operands import Operands, Side, Slot, each
from tpu_dist._regions import state
from tpu_dist._work import Work

if TYPE_CHECKING:
    from tpu_dist._backend import Backend

Request = tuple[str, str | None, float, int, float | None, tuple[list[int], list[int]] | None]
"""The collective, its reduce op, the op's factor, the root, the timeout, and the input and output splits."""


class Span(Operands):
    """Operands that show their call in a profiler's trace, from the moment that its route is known."""

    is_watched = True

    def __init__(self, backend: "Backend", name: str, inputs: list[Side], outputs: list[Side]) -> None:
        super().__init__(inputs, outputs)
        self._backend, self._name, self._spans = backend, name, contextlib.ExitStack()

    def _open(self, route: str) -> None:
        if profiler._is_profiler_enabled:
            size = max(sum(tensor.nbytes for tensor in each(side)) for side in (self.inputs, self.outputs))
            group = f"group={self._backend.label} ranks={len(self._backend.members)}"
            self._spans.enter_context(
                profiler.record_function(f"tpu_dist:{self._name} {group} bytes={size} route={route}")
            )

    def stage(self) -> tuple[list[Side], list[Side]]:
        self._open("host")
        return super().stage()

    def pack(self, slots: Sequence[Slot]) -> list[torch.Tensor]:
        self._open("device")
        return super().pack(slots)

    def __enter__(self) -> "Span":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._spans.close()


def _promise(backend: "Backend") -> str:
    if state.depth or state.lockstep:
        return "lockstep"
    # The default group always keeps its place, and the others give way to it.
    return "unordered" if not backend.is_default and _threads.others_use_the_device() else "none"


def run_on_tpu(backend: "Backend", request: Request, operands: Operands, wait: bool) -> Work | None:
    device, executor = backend.world.device, backend.world.executor
    assert executor is not None
    sides = (operands.inputs, operands.outputs)
    if state.tracing is not None:
        slots, module = _native.Device.lower_fused(backend.native, request, sides, state.tracing[backend])
        if module is not None:
            operands.unpack(executor.compile(*module).call(operands.pack(slots)))
        return Work([], list(each(operands.outputs)))

    executor.refuse_tracing(request[0])
    if get_ident() != _threads.MAIN and operands.inputs and len(backend.members) > 1:
        _threads.note_device_user()
    started, launched = device.run(backend.native, request, sides, operands, _promise(backend), wait)
    if started is None:
        operands.pass_through(request[2])
    on_device = launched and bool(operands.inputs)
    if started is None or on_device:
        return (
            None
            if wait
            else Work([started] if started else [], list(each(operands.outputs)), None, on_device)
        )
    if not wait:
        return backend.backlog.add(started, operands)
    started.wait(None)
    operands.unstage()
    return None
