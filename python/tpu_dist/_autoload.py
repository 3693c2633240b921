"""Runs as torch is imported. It changes nothing unless there is a TPU or a virtual slice."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_active = False


def is_virtual() -> bool:
    return bool(os.environ.get("TPU_DIST_VIRTUAL"))


def has_device() -> bool:
    """torch-tpu adds `torch.tpu` even where it finds no TPU, so that module proves nothing."""
    import torch

    return torch._C._get_privateuse1_backend_name() == "tpu"


def is_quiet() -> bool:
    return is_virtual() and "TPU_DIST_VIRTUAL_VERBOSE" not in os.environ


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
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


def activate() -> None:
    """Starts the `tpu` device if there is one, and makes `tpu_dist` its backend."""
    global _active
    if _active or importlib.util.find_spec("torch_tpu") is None:
        return
    _active = True
    with _quietly():
        import torch_tpu._loader

        # torch runs its entry points in no set order, and the last backend to register a name gets it.
        torch_tpu._loader.load()
        if is_virtual() or has_device():
            from tpu_dist._core import startup

            startup.start()


class _CoreWatcher:
    """Importing `torch_tpu` before `torch` switches torch's entry points off, ours among them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch_tpu":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_activate(module: ModuleType) -> None:
                with _quietly():
                    execute(module)
                activate()

            spec.loader.exec_module = execute_then_activate  # type: ignore[method-assign]
        return spec


def watch_for_core() -> None:
    """Called as Python starts, in tpurun's workers only."""
    sys.meta_path.insert(0, _CoreWatcher())
