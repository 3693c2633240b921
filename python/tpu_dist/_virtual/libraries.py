"""Where the virtual slice's two libraries are. This file imports no torch."""

from tpu_dist import _environment, _native
from tpu_dist._virtual import files


def _require(name: str) -> str:
    if path := files.find(name):
        return path
    raise ModuleNotFoundError(f"a virtual slice needs {name}: {_native.install_command()}")


def paths() -> tuple[str, str]:
    """The plugin and its engine."""
    _require("torch-tpu")
    return _require("tpu-dist's virtual slice"), _require("xla-cpu-pjrt")


def variables() -> dict[str, str | None]:
    """What makes the core load the plugin in place of libtpu. It reads them as it is imported."""
    return _native.virtual_slice_variables(*paths())


def select() -> None:
    """Sets those variables, unless a launcher has."""
    if not (_environment.is_set("TPU_LIBRARY_PATH") and _environment.is_set("TPU_DIST_VIRTUAL_ENGINE")):
        _environment.set_variables(variables())
