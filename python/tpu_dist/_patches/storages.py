"""A tensor's memory: moving it, streams, and having none."""

from typing import Any

import torch

from tpu_dist._patches import kernels

_BACKENDS = (torch.DispatchKey.CPU, torch.DispatchKey.PrivateUse1)


def allow_record_stream() -> str | None:
    """PJRT keeps a buffer for as long as a launch uses it, so there is nothing to do."""
    return kernels.supply({"record_stream": lambda tensor, stream: None})


def keep_parameters_when_moved() -> None:
    """torch lets a tensor's `data` change between the CPU and the devices that it knows by name. The core's
    dense tensors are of the same C++ class, so it is as safe for them."""

    def is_dense(keys: Any) -> bool:
        return bool(keys.has(torch.DispatchKey.Dense)) and any(map(keys.has, _BACKENDS))

    def are_compatible(tensor: torch.Tensor, other: torch.Tensor) -> bool:
        keys, other_keys = torch._C._dispatch_keys(tensor), torch._C._dispatch_keys(other)
        return bool(keys == other_keys) or (is_dense(keys) and is_dense(other_keys))

    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.library.impl("_has_compatible_shallow_copy_type", are_compatible, key)


def _has_data(storage: torch.UntypedStorage) -> bool:
    try:
        storage.data_ptr()
    except RuntimeError:
        return False
    return True


def allow_null_storages() -> None:
    """Such a tensor has only a shape. Any use of its data is an error."""
    name = "aten::set_.source_Storage_storage_offset"
    cores, on_the_cpu = (torch.library.get_kernel(name, key) for key in ("PrivateUse1", "CPU"))

    def set_storage(keys: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *layout: Any) -> Any:
        if _has_data(storage):
            return cores.call_boxed(keys, tensor, storage, *layout)
        # The CPU's kernel touches no data.
        on_the_cpu.call_boxed(keys, tensor, storage, *layout)
        torch._C._set_storage_data_ptr_access_error_msg(
            storage._cdata, "this tpu tensor's storage has no data"
        )
        return tensor

    kernels.library.impl(name, set_storage, "PrivateUse1", with_keyset=True, allow_override=True)
