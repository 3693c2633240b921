"""Tells whether the program is failing, so that its calls may never be matched."""

import contextlib
import ctypes
import functools
import gc
import io
import signal
import sys
from collections.abc import Callable
from typing import Any

from tpu_dist import _compat

_code = 0


def is_failing() -> bool:
    """Whether an exception is ending the program, or being handled. An exit with code 0 is none."""
    error = sys.exception() or getattr(sys, "last_value", None)
    is_raising = bool(error.code) if isinstance(error, SystemExit) else error is not None
    return is_raising or _code != 0


def at_exit() -> int:
    """For an exit handler: the code with which the program has ended."""
    error = getattr(sys, "last_value", None)
    return _code or (128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else int(error is not None))


def flush_files() -> None:
    """For a process that may have to end without Python's own shutdown."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def watch() -> None:
    """Python keeps no trace of the `SystemExit` that ends it. But it reads that exception's `code` when no
    frame is left, which nothing else does. Wrapping `sys.exit` alone would miss `raise SystemExit`, and
    count an exit that was caught."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    member = attributes["code"]

    def read(error: SystemExit) -> Any:
        global _code
        code = member.__get__(error)
        if sys._getframe().f_back is None:
            _code = code % 256 if isinstance(code, int) else int(code is not None)
        return code

    attributes["code"] = property(read, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    make_exit_objects()


@functools.cache
def make_exit_objects() -> str | None:
    """Python 3.11's `sys.exit` makes an exception object, with a `code`, only if a handler asks for one."""
    if sys.version_info >= (3, 12):
        return "this Python does not need it"

    @_compat.wrap(sys, "exit")
    def raise_object(pythons: Callable[..., None], *status: Any) -> None:
        try:
            pythons(*status)
        except SystemExit:
            raise

    return None
