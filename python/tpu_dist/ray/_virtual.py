"""What only a virtual slice needs under Ray."""

import sys
from typing import Any

from tpu_dist import _environment, _virtual_libraries


def virtual_runtime_env() -> dict[str, Any]:
    """The `runtime_env` for an actor that imports torch before it joins a virtual slice."""
    return {"env_vars": _virtual_libraries.variables()}


def check_not_too_late(plugin: str) -> None:
    if "torch" in sys.modules and _environment.text("TPU_LIBRARY_PATH") != plugin:
        raise RuntimeError(
            "this actor imported torch before it joined, so it cannot load the virtual slice: create it with "
            "runtime_env=tpu_dist.ray.virtual_runtime_env() (in Ray Train, RunConfig's worker_runtime_env)"
        )


def start_device() -> None:
    """Importing torch starts the device only if the slice's variables were already set."""
    if not _environment.has_device():
        from tpu_dist._core import startup

        with _environment.quietly():
            startup.start()
