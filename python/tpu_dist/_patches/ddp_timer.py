"""Hides the warning that DDP's logger gives, once in a process, about having no timer for a `tpu` model."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _compat

_METHOD = "set_runtime_stats_and_log"


@_compat.untraced
class _Silencer:
    def __init__(self) -> None:
        self._original = vars(dist.Logger)[_METHOD]
        with torch._C._DisableTorchDispatch():
            self._carrier = torch.zeros(1, device="cpu")

    def match(self, message: str) -> bool:
        """As a warning filter's pattern. Once the warning has come, torch gets its own method back."""
        is_the_timers = message.startswith("Time stats are currently only collected")
        if is_the_timers:
            setattr(dist.Logger, _METHOD, self._original)
        return is_the_timers

    def __get__(self, logger: Any, _owner: Any) -> Any:
        return self if logger is None else functools.partial(self.log, logger)

    def log(self, logger: Any) -> None:
        # `catch_warnings` would make the program's own warnings repeat at every step.
        filters: Any = warnings.filters
        ignore = ("ignore", self, UserWarning, None, 0)
        filters.insert(0, ignore)
        try:
            # A C++ warning goes straight to stderr, unless it comes during one of torch's operators.
            self._carrier.apply_(lambda _: self._original.__get__(logger, dist.Logger)() or 0)
        finally:
            filters.remove(ignore)


def silence() -> None:
    setattr(dist.Logger, _METHOD, _Silencer())
