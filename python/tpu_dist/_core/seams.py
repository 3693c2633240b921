"""The private parts of torch-tpu that this package relies on. Importing it checks that they are there."""

import ctypes
import functools
import importlib
import importlib.metadata
from pathlib import Path
from typing import Any

import torch
import torch_tpu

SUPPORTED = "0.2.0"
REQUIRED = {
    "_loader": ["load", "_init_device"],
    "_internal.compile.compiler": ["StaticCompiler", "CompiledArtifact", "has_dynamic_symints"],
    "_internal.compile.split_compiler": ["SplitCompiler._compile_graph"],
    "_internal.compile.tpu_torch_compile": ["parse_mlir_text", "compile_mlir", "execute"],
    "_internal.device._device_ops_backend": ["_get_local_device_attributes", "_synchronize_device"],
    "_internal.distributed.collective_ops": ["COLLECTIVE_OPS"],
    "_internal.distributed.device_mesh": ["topology_aware_mesh"],
    "_internal.distributed.tpu_distributed": [
        "global_device_id",
        "all_global_device_ids",
        "enter_spmd_safe_region",
        "exit_spmd_safe_region",
    ],
    "_internal.execution_mode.execution_mode_impl": [
        "_get_eager_mode",
        "_push_eager_mode",
        "_pop_eager_mode",
    ],
    "_internal.pallas.tpu_torch_pallas": [
        "register_custom_kernel",
        "lookup_custom_kernel",
        "call_custom_kernel",
    ],
    "_internal.sync.sync": ["synchronize", "is_materialized", "computation_mlir"],
    "_internal.utils.hardware": ["get_tpu_device_count", "get_tpu_device_name", "get_hbm_bytes_per_device"],
}


def _load(name: str) -> Any:
    try:
        module = importlib.import_module(f"torch_tpu.{name}")
        for path in REQUIRED[name]:
            functools.reduce(getattr, path.split("."), module)
    except (ImportError, AttributeError) as error:
        installed = importlib.metadata.version("torch-tpu")
        raise ImportError(
            f"tpu-dist supports torch-tpu {SUPPORTED}, but {installed} is installed "
            f"and differs in {name} ({error}). Run: pip install torch-tpu=={SUPPORTED}"
        ) from error
    return module


loader = _load("_loader")
compiler = _load("_internal.compile.compiler")
split_compiler = _load("_internal.compile.split_compiler")
mlir = _load("_internal.compile.tpu_torch_compile")
device_ops = _load("_internal.device._device_ops_backend")
collective_ops = _load("_internal.distributed.collective_ops")
device_mesh = _load("_internal.distributed.device_mesh")
distributed = _load("_internal.distributed.tpu_distributed")
modes = _load("_internal.execution_mode.execution_mode_impl")
kernels = _load("_internal.pallas.tpu_torch_pallas")
sync = _load("_internal.sync.sync")
hardware = _load("_internal.utils.hardware")


def start_runtime() -> None:
    """The core starts PJRT for its first tensor that holds data."""
    torch.zeros(1).to("tpu")


def log_errors_only() -> None:
    """The core never initialises Abseil's logging, so no variable or flag reaches it."""
    library = ctypes.CDLL(str(Path(torch_tpu.__file__).parent / "csrc" / "common" / "libxla_base.so"))
    set_level = getattr(library, "_ZN4absl12lts_2026052614SetMinLogLevelENS0_18LogSeverityAtLeastE", None)
    if set_level is not None:
        set_level(2)
