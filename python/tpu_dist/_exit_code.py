"""Tells whether the program is failing, so that its calls may never be matched."""

import ctypes
import gc
import sys
from typing import Any

_exits_with_failure = False


def is_failing() -> bool:
    """Whether an exception is ending the program, or being handled. An exit with code 0 is none."""
    error = sys.exception() or getattr(sys, "last_value", None)
    is_raising = bool(error.code) if isinstance(error, SystemExit) else error is not None
    return is_raising or _exits_with_failure


def has_failed() -> bool:
    """For an exit handler: whether the program has ended with an exception, or with a code other than 0."""
    return _exits_with_failure or getattr(sys, "last_value", None) is not None


def watch() -> None:
    """Python keeps no trace of the `SystemExit` that ends it. But it reads that exception's `code` when no
    frame is left, which nothing else does. Wrapping `sys.exit` would miss `raise SystemExit`, and count an
    exit that was caught."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    member = attributes["code"]

    def read(error: SystemExit) -> Any:
        global _exits_with_failure
        code = member.__get__(error)
        if sys._getframe().f_back is None:
            _exits_with_failure = not (code is None or (isinstance(code, int) and code == 0))
        return code

    attributes["code"] = property(read, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
