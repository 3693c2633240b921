"""What only a virtual slice needs under Ray."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from tpu_dist import _autoload


def _find(package: str, file: str) -> str:
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or []:
        if Path(folder, file).exists():
            return str(Path(folder, file).absolute())
    raise ModuleNotFoundError(f'a virtual slice needs {package}/{file}: pip install "tpu-dist[tpu]"')


def plugins() -> tuple[str, str]:
    """The virtual slice and its engine. Every node must have them at the same paths."""
    _find("torch_tpu", "__init__.py")
    return (
        _find("tpu_dist", "libtpu_dist_virtual_slice.so"),
        _find("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so"),
    )


def virtual_runtime_env() -> dict[str, Any]:
    """The `runtime_env` for an actor that imports torch before it joins a virtual slice."""
    plugin, engine = plugins()
    return {
        "env_vars": {"TPU_LIBRARY_PATH": plugin, "TPU_DIST_VIRTUAL_ENGINE": engine, "TPU_SKIP_MDS_QUERY": "1"}
    }


def check_not_too_late(plugin: str) -> None:
    if "torch" in sys.modules and os.environ.get("TPU_LIBRARY_PATH") != plugin:
        raise RuntimeError(
            "this actor imported torch before it joined, so it cannot load the virtual slice: create it with "
            "runtime_env=tpu_dist.ray.virtual_runtime_env() (in Ray Train, RunConfig's worker_runtime_env)"
        )


def start_device() -> None:
    """Importing torch starts the device only if the slice's variables were already set."""
    if not _autoload.has_device():
        from tpu_dist._core import startup

        with _autoload._quietly():
            startup.start()
