"""Lets `torch.Stream` take the `tpu` device with no index, as it takes `cuda`."""

from typing import Any

import torch

from tpu_dist import _compat, _native
from tpu_dist._patches.indices import own


def _with_index(device: Any) -> Any:
    return own(device) if isinstance(device, str | torch.device) else device


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, Any]:
    named = {key: _with_index(value) if key == "device" else value for key, value in (kwargs or {}).items()}
    return (*map(_with_index, args[:1]), *args[1:]), named


def take_any_index() -> None:
    _compat.never_trace(_arguments)
    _native.adapt_constructor(torch.Stream, _arguments)
