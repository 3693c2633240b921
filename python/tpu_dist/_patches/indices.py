"""Lets `LOCAL_RANK` be a device index, as on GPUs.

A process drives one TPU device, which the core calls `tpu:0`. Whatever index a new tensor is given, the core
puts it on that device.
"""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tpu_dist import _environment
from tpu_dist._compat import wrap
from tpu_dist._core import seams
from tpu_dist._patches.methods import Method

OWN = torch.device("tpu", 0)


@functools.cache
def host_devices() -> int:
    """The core reads the PCI bus each time that it is asked."""
    return int(seams.hardware.get_tpu_device_count())


def _own_index(index: int) -> int:
    """A negative index means no device, and stays."""
    if index <= 0:
        return index
    on_host = max(host_devices(), 1)
    given = _environment.number_if_any("LOCAL_RANK")
    # A child of `mp.spawn` has no local rank until it has joined.
    if index in (range(on_host) if given is None else (given, given % on_host)):
        return 0
    known = f"This host has {on_host}" if given is None else f"This one's LOCAL_RANK is {given}"
    raise ValueError(
        f"tpu:{index} is not this process's device. A process drives one TPU device, whose index is 0 or its "
        f'LOCAL_RANK. {known}. The device "tpu" is always right'
    )


def own(device: Any) -> Any:
    """`tpu:0` for an index or a `tpu` device that means this process's. Anything else is given back."""
    if isinstance(device, int):
        return _own_index(device)
    named = torch.device(device) if isinstance(device, str) else device
    if isinstance(named, torch.device) and named.type == "tpu":
        _own_index(named.index or 0)
        return OWN
    return device


def in_accelerator() -> None:
    """Choosing the device or asking for it does not start the runtime, which would wait for other ranks."""

    def select(index: int) -> None:
        _own_index(index)

    def exchange(index: int) -> int:
        return -1 if _own_index(index) < 0 else 0

    native: Any = torch._C
    native._accelerator_setDeviceIndex, native._accelerator_getDeviceIndex = select, lambda: 0
    native._accelerator_exchangeDevice = native._accelerator_maybeExchangeDevice = exchange
    for name in ("_accelerator_getStream", "_accelerator_getDefaultGenerator"):
        wrap(native, name)(lambda torchs, index: torchs(_own_index(index)))


def _without_index(device: Any) -> Any:
    """As in the core, any index will do. Anything but a `tpu` device is given back."""
    kind = type(device)
    if kind is torch.device:
        return OWN if device.index and device.type == "tpu" else device
    if kind is str:
        return _without_index(torch.device(device)) if device.startswith("tpu:") else device
    return min(device, 0) if kind is int else device


class _To(Method):
    def call(self, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return self.torchs(tensor, _without_index(args[0]), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = _without_index(kwargs["device"])
        return self.torchs(tensor, **kwargs)


def in_moves() -> None:
    """torch would copy from `tpu:0` to `tpu:1`, so every rank but the first would change only the copy."""
    _To.install("to")

    @wrap(torch.storage, "_to")
    def move_storage(torchs: Any, storage: Any, device: torch.device, *args: Any) -> Any:
        return torchs(storage, _without_index(device), *args)


def in_device_module() -> None:
    module: Any = sys.modules["torch.tpu"]
    get_state, set_state = map(seams.as_torch_calls, (module.get_rng_state, module.set_rng_state))

    def set_device(device: int | str | torch.device) -> None:
        if not isinstance(device, int) and torch.device(device).type != "tpu":
            raise ValueError(f"set_device takes an index or a tpu device, not {device}")
        own(device)

    def get_rng_state(device: int | str | torch.device = "tpu") -> Any:
        return get_state(own(device))

    def set_rng_state(new_state: torch.Tensor, device: int | str | torch.device = "tpu") -> None:
        set_state(new_state, own(device))

    module.set_device, module.get_rng_state, module.set_rng_state = set_device, get_rng_state, set_rng_state


def in_groups() -> None:
    for name in ("init_process_group", "_new_group_with_tag"):
        signature = inspect.signature(getattr(c10d, name))

        @wrap(c10d, name)
        def with_own_device(torchs: Any, *args: Any, _signature: Any = signature, **kwargs: Any) -> Any:
            call = _signature.bind(*args, **kwargs)
            if "device_id" in call.arguments:
                call.arguments["device_id"] = own(call.arguments["device_id"])
            return torchs(*call.args, **call.kwargs)

    dist.init_process_group = c10d.init_process_group

    @wrap(c10d, "_new_process_group_helper")
    def helper(
        torchs: Any, size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        # A side group inherits the default one's device. gloo serves a GPU, but not a TPU.
        if kwargs.get("device_id") == OWN and backend == dist.Backend.GLOO:
            kwargs["device_id"] = None
        return torchs(size, rank, ranks, backend, *args, **kwargs)


def in_ddp() -> None:
    @wrap(sys.modules["torch.nn.parallel.distributed"], "_get_device_index")
    def index_of(torchs: Any, device: Any, *args: Any) -> Any:
        return torchs(own(device), *args)


def in_fsdp1() -> None:
    @wrap(sys.modules["torch.distributed.fsdp._init_utils"], "_get_device_from_device_id")
    def device_of(torchs: Any, device: Any, *args: Any) -> Any:
        return torchs(own(device), *args)


def in_loading() -> None:
    def restore(storage: Any, location: str) -> Any:
        return storage.to(device=own(location)) if location.startswith("tpu:") else None

    # torch's own, which counts the devices, has priority 23.
    torch.serialization.register_package(19, lambda storage: None, restore)


def in_safetensors() -> None:
    @wrap(sys.modules["safetensors.torch"], "load_file")
    def load_file(theirs: Any, filename: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
        if own(device) not in (0, OWN):
            return theirs(filename, device, *args, **kwargs)
        return {name: tensor.to(OWN) for name, tensor in theirs(filename, "cpu", *args, **kwargs).items()}


def in_fake_tensors() -> None:
    from torch._subclasses.fake_tensor import FakeTensor

    torchs = FakeTensor._normalize_fake_device

    def normalize(device: torch.device) -> torch.device:
        return OWN if device.type == "tpu" else torchs(device)

    FakeTensor._normalize_fake_device = staticmethod(normalize)  # type: ignore[method-assign]


def _host_ranks() -> int:
    return _environment.number_if_any("LOCAL_WORLD_SIZE") or max(host_devices(), 1)


def in_subgroups() -> None:
    """torch takes the count of a process's devices for that of a host's ranks."""

    @wrap(c10d, "new_subgroups")
    def new_subgroups(torchs: Any, group_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        return torchs(_host_ranks() if group_size is None else group_size, *args, **kwargs)

    dist.new_subgroups = c10d.new_subgroups


def in_hybrid_fsdp1() -> None:
    @wrap(sys.modules["torch.distributed.fsdp._init_utils"], "_init_intra_and_inter_node_groups")
    def make_groups(torchs: Any, world: Any, _devices: int) -> Any:
        return torchs(world, _host_ranks())
