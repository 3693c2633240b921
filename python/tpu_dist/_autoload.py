"""Runs as torch or the core is imported, in every program. With no TPU and no virtual slice, it only lets the
core load, and imports no part of this package but `_environment`."""

import contextlib
import importlib.util
from collections.abc import Iterator
from types import ModuleType

from tpu_dist import _environment

_active = False


def _select_plugin() -> None:
    if _environment.is_virtual():
        from tpu_dist._virtual import libraries

        libraries.select()


def activate() -> None:
    """Makes `tpu_dist` the backend of the `tpu` device, if there is one."""
    global _active
    if _environment.is_set("TPU_DIST_SUPERVISOR"):
        _environment.supervise()
    _select_plugin()
    if _active or importlib.util.find_spec("torch_tpu") is None:
        return
    _active = True
    with _environment.quietly():
        import torch_tpu._loader

        # torch runs its entry points in no set order, and the last backend to register a name gets it.
        torch_tpu._loader.load()
    if _environment.is_virtual() or _environment.has_device():
        from tpu_dist._core import startup

        startup.start()


@contextlib.contextmanager
def _even_without_libtpu(core: ModuleType) -> Iterator[None]:
    """The core aborts as it loads unless it finds a PJRT plugin. With no virtual slice named, ours starts
    no device. A child must not inherit the variable, which it would take for the user's own libtpu."""
    _environment.has_no_libtpu = not (
        _environment.is_set("TPU_LIBRARY_PATH") or _environment.libtpu_package()
    )
    if _environment.has_no_libtpu:
        _environment.set_variables({"TPU_LIBRARY_PATH": _environment.PLUGIN})
    # That file prints only "libtpu not found.". Replacing sys.stdout would also catch other threads, and
    # modules that keep it.
    vars(core)["print"] = lambda *_: None
    try:
        yield
    finally:
        vars(core).pop("print", None)
        if _environment.has_no_libtpu:
            _environment.set_variables({"TPU_LIBRARY_PATH": None})


def _load_core(load: _environment.Load, core: ModuleType) -> None:
    """The core loads its plugin as it is imported, which may be before torch runs our entry point. And if
    that is before `torch`, it switches the entry points off."""
    _select_plugin()
    with _even_without_libtpu(core), _environment.quietly():
        load(core)
    is_ours = any(map(_environment.is_set, ("TPU_DIST_JOB_SECRET", "TPU_DIST_VIRTUAL", "RAY_RAYLET_PID")))
    if is_ours or (_environment.has_no_libtpu and _environment.has_device()):
        activate()


core_watcher = _environment.Watcher("torch_tpu", _load_core)
"""`tpu_dist_early.pth` asks it whenever `torch_tpu` is looked for."""
