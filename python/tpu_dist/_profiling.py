"""Shows calls in a profiler's trace."""

import contextlib
from collections.abc import Sequence
from types import TracebackType

import torch
from torch.autograd import profiler

from tpu_dist._operands import Operands, Side, Sides, Slot, each


class Span(Operands):
    """Operands that show their call from the moment that its route is known."""

    def __init__(self, label: str, size: int, name: str, inputs: list[Side], outputs: list[Side]) -> None:
        """`label` and `size` are the group's."""
        super().__init__(inputs, outputs)
        self._group, self._name, self._spans = (label, size), name, contextlib.ExitStack()

    def _open(self, route: str) -> None:
        size = max(sum(tensor.nbytes for tensor in each(side)) for side in (self.inputs, self.outputs))
        group = "group={} ranks={}".format(*self._group)
        self._spans.enter_context(
            profiler.record_function(f"tpu_dist:{self._name} {group} bytes={size} route={route}")
        )

    def stage(self, writes: bool) -> Sides:
        self._open("host")
        return super().stage(writes)

    def pack(self, slots: Sequence[Slot]) -> list[torch.Tensor]:
        self._open("device")
        return super().pack(slots)

    def hold_message(self) -> torch.Tensor:
        self._open("device")
        return super().hold_message()

    def __enter__(self) -> "Span":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._spans.close()
