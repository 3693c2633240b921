"""Gives the core the compiler options that move collectives to the SparseCore.

The core's pinned streams and its own switch for skinny collectives act only on what it runs eagerly, and our
modules are traced. Its compiler options reach both, and are part of the keys of its caches.
"""

import contextlib

from tpu_dist._core import seams

switches: list[str] = []
"""Those that the job's world turns on."""


def apply() -> contextlib.ExitStack:
    """Turns them on for what this thread compiles, until the result is closed."""
    stack = contextlib.ExitStack()
    if switches:
        seams.compiler_options.push_compiler_options(dict.fromkeys(switches, "true"))
        stack.callback(seams.compiler_options.pop_compiler_options)
    return stack
