"""How a patch replaces a method of `Tensor`."""

import abc
import functools
import inspect
import types
from typing import Any

import torch
from torch._dynamo.variables.builder import SourcelessBuilder
from torch.compiler import is_dynamo_compiling

from tpu_dist._compat import untraced


@untraced
class Method(abc.ABC):
    """It equals torch's, which tensor subclasses have put in their tables. Dynamo traces only that."""

    __name__: str

    def __init__(self, torchs: Any) -> None:
        functools.update_wrapper(self, torchs, updated=())
        self.torchs = torchs

    @abc.abstractmethod
    def call(self, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def __call__(self, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.torchs(tensor, *args, **kwargs)
        return self.call(tensor, args, kwargs)

    @classmethod
    def install(cls, name: str) -> None:
        setattr(torch.Tensor, name, cls(getattr(torch.Tensor, name)))
        # Under a mode, such as a default device, Dynamo looks the method up on the class.
        handlers = vars(SourcelessBuilder)["_type_handlers"]
        handlers[cls] = lambda tracer, method: SourcelessBuilder.create(tracer, inspect.unwrap(method))

    def __get__(self, tensor: torch.Tensor | None, _owner: type | None = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (torch.Tensor, self.__name__)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.torchs == other)

    def __hash__(self) -> int:
        return hash(self.torchs)
