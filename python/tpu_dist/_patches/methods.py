"""How a patch replaces a method of `Tensor`."""

import functools
import types
from typing import Any

import torch


class Method:
    """It equals torch's, which tensor subclasses have already put in their tables."""

    def __init__(self, torchs: Any) -> None:
        functools.update_wrapper(self, torchs, updated=())
        self.torchs = torchs

    def __call__(self, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def install(cls, name: str) -> None:
        setattr(torch.Tensor, name, cls(getattr(torch.Tensor, name)))

    def __get__(self, tensor: torch.Tensor | None, _owner: type | None = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.torchs == other)

    def __hash__(self) -> int:
        return hash(self.torchs)
