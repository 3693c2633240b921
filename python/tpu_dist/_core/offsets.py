"""Gives a compiled graph its views at the storage offsets that it was compiled for.

The core compiles for a view's whole span, offset included, but a view that comes out of an earlier graph
starts at 0. That happens between the pieces of a split graph, and to a microbatch that a forward graph saves
for its backward one.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tpu_dist._core import seams
from tpu_dist._tensors import span_of

_Artifact: Any = seams.compiler.CompiledArtifact


def unboxed(args: tuple[Any, ...]) -> Sequence[Any]:
    """A compiled graph's inputs, which may come as one list."""
    return args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args


def offsets_of(inputs: Sequence[Any]) -> dict[int, int]:
    """By the input's index, where it is not 0."""
    found = {
        index: each.storage_offset()
        for index, each in enumerate(inputs)
        if torch.is_tensor(each) and not each.is_cpu
    }
    return {index: offset for index, offset in found.items() if isinstance(offset, int) and offset}


def _moved(view: torch.Tensor, offset: int) -> torch.Tensor:
    flat = view.detach().as_strided([span_of(view.shape, view.stride())], [1], view.storage_offset())
    return torch.cat([flat.new_zeros(offset), flat]).as_strided(view.shape, view.stride(), offset)


class AtOffsets(_Artifact):  # type: ignore[misc]
    def __init__(self, compiled: Any, offsets: dict[int, int]) -> None:
        super().__init__()
        self._compiled, self._offsets = compiled, offsets

    def __reduce__(self) -> tuple[Any, ...]:
        return AtOffsets, (self._compiled, self._offsets)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def resolve(self) -> None:
        self._compiled.resolve()

    @property
    def is_resolved(self) -> bool:
        return bool(self._compiled.is_resolved)

    def updates_default_generator_state(self) -> bool:
        return bool(self._compiled.updates_default_generator_state())

    def __call__(self, *boxed: Any) -> Any:
        args = list(unboxed(boxed))
        for index, offset in self._offsets.items():
            if args[index].storage_offset() != offset and args[index].numel():
                args[index] = _moved(args[index], offset)
        return self._compiled(*args)
