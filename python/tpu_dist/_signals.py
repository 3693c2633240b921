"""Puts the extension's `Handler` before each signal handler, so that a handler's calls follow the call that
it has interrupted. The program still sees its own handlers."""

import contextlib
import functools
import importlib
import signal
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from tpu_dist import _compat, _native

P = ParamSpec("P")
R = TypeVar("R")
_MODE_KEYS = torch.DispatchKeySet(torch.DispatchKey.Python).add(torch.DispatchKey.PythonTLSSnapshot)


def one_call(function: Callable[P, R]) -> Callable[P, R]:
    """No call of a signal handler comes in the middle of this function."""

    @functools.wraps(function)
    def whole(*args: P.args, **kwargs: P.kwargs) -> R:
        return _native.as_one_call(function, args, kwargs)

    return whole


def _dispatch_keys() -> tuple[torch.DispatchKeySet, torch.DispatchKeySet]:
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def modes_now() -> Callable[[], contextlib.ExitStack]:
    """Gives what puts torch's modes on this thread back as they are now, until its result is closed. A
    handler that is set aside may be inside `no_grad`, `inference_mode` or `autocast`."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    then = _dispatch_keys()

    def restore() -> contextlib.ExitStack:
        # These follow the stack of dispatch modes, which stays as the handler has left it.
        keys = [
            (old - _MODE_KEYS) | (new & _MODE_KEYS) for old, new in zip(then, _dispatch_keys(), strict=True)
        ]
        stack = contextlib.ExitStack()
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(torch._C._ForceDispatchKeyGuard(*keys))
        return stack

    return restore


def _ours(handler: Any) -> Any:
    """Python's own handler for Ctrl-C makes no call, and may raise anywhere."""
    is_programs = callable(handler) and handler is not signal.default_int_handler
    return _native.Handler(handler) if is_programs else handler


def _programs(handler: Any) -> Any:
    return handler.own if isinstance(handler, _native.Handler) else handler


def order_handlers() -> None:
    # The functions of `signal`, however they were imported, look these up at each call.
    builtin = importlib.import_module("_signal")
    get, put = builtin.getsignal, builtin.signal
    _compat.wrap(builtin, "getsignal")(lambda pythons, number: _programs(pythons(number)))

    @_compat.wrap(builtin, "signal")
    def replace(pythons: Any, number: int, new: Any) -> Any:
        old = pythons(number, _ours(new))
        _native.keep_listening()
        return _programs(old)

    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if (handler := _ours(get(number))) is not get(number):
                _native.keeping_action(number, functools.partial(put, number, handler))
