"""What this process runs on, as far as that is known before the device starts. Every program that imports
torch imports this, so it imports no other part of the package."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Load = Callable[[ModuleType], None]
"""Runs a module's body."""

PLUGIN = os.path.join(os.path.dirname(__file__), "libtpu_dist_virtual_slice.so")
has_no_libtpu = False
"""The core has loaded our plugin only because there was no other."""


class Watcher:
    """A finder for `sys.meta_path`. It leaves once its module is loaded, not when it is only looked up."""

    def __init__(self, name: str, around: Callable[[Load, ModuleType], None]) -> None:
        self._name, self._around, self._is_looking = name, around, False

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                self._around(execute, module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def set_variables(variables: Iterable[tuple[str, str | None]]) -> None:
    """`None` unsets one."""
    for name, value in variables:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_virtual() -> bool:
    return bool(os.environ.get("TPU_DIST_VIRTUAL"))


def has_device() -> bool:
    """torch-tpu adds `torch.tpu` even where it finds no TPU, so that module proves nothing."""
    import torch

    return torch._C._get_privateuse1_backend_name() == "tpu"


def libtpu_package() -> str | None:
    """The library of the package `libtpu`, if that is installed."""
    package = importlib.util.find_spec("libtpu")
    return os.path.join(os.path.dirname(package.origin), "libtpu.so") if package and package.origin else None


def require_libtpu() -> None:
    """Called before the device starts. The core would abort on the plugin's own refusal."""
    if has_no_libtpu:
        raise RuntimeError(
            f'this host has TPUs, but {sys.executable} has no libtpu. Run: pip install "tpu-dist[tpu]"'
        )


def is_quiet() -> bool:
    return is_virtual() and "TPU_DIST_VIRTUAL_VERBOSE" not in os.environ


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back what is written to stderr, by C++ too, and shows it only if the body fails."""
    if not is_quiet() or sys.stderr is None:
        yield
        return
    sys.stderr.flush()
    terminal, held = os.dup(2), os.memfd_create("stderr")
    os.dup2(held, 2)
    try:
        yield
    except BaseException:
        sys.stderr.flush()
        os.write(terminal, os.pread(held, 1 << 20, 0))
        raise
    finally:
        sys.stderr.flush()
        os.dup2(terminal, 2)
        os.close(terminal)
        os.close(held)
