"""Where the virtual slice's two libraries are. This file imports no torch."""

import importlib.util
import os
from pathlib import Path

from tpu_dist import _environment, _native


def _missing(file: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(f"a virtual slice needs {file}: {_native.install_command()}")


def _find(package: str, file: str) -> str:
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or []:
        if Path(folder, file).exists():
            return str(Path(folder, file).absolute())
    raise _missing(f"{package}/{file}")


def paths() -> tuple[str, str]:
    """The plugin and its engine."""
    _find("torch_tpu", "__init__.py")
    if not os.path.exists(_environment.PLUGIN):
        raise _missing(_environment.PLUGIN)
    return _environment.PLUGIN, _find("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so")


def variables() -> dict[str, str | None]:
    """What makes the core load the plugin in place of libtpu. It reads them as it is imported."""
    return _native.virtual_slice_variables(*paths())


def select() -> None:
    """Sets those variables, unless a launcher has."""
    if not (_environment.is_set("TPU_LIBRARY_PATH") and _environment.is_set("TPU_DIST_VIRTUAL_ENGINE")):
        _environment.set_variables(variables())
