"""Finds files of installed packages, and imports none of them.

tpurun runs this file's text in its workers' Python, so it uses only the standard library.
"""

import importlib.util
import os

_PATHS = {
    "torch-tpu": "torch_tpu/__init__.py",
    "tpu-dist's virtual slice": "tpu_dist/libtpu_dist_virtual_slice.so",
    "xla-cpu-pjrt": "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",
    "libtpu": "libtpu/__init__.py",
}


def find(name: str) -> str:
    """The path of one of `_PATHS`, or an empty string if it is not installed."""
    package, file = _PATHS[name].split("/", 1)
    spec = importlib.util.find_spec(package)
    paths = [os.path.join(folder, file) for folder in (spec and spec.submodule_search_locations) or []]
    return next((os.path.abspath(path) for path in paths if os.path.exists(path)), "")
