"""The steps that turn an actor's process into a rank. They run in the actor, in this order."""

import importlib
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import ray
from ray._private.accelerators import tpu as ray_tpu

from tpu_dist import _autoload, _environment, _native

_NOTICE_SECONDS = 2
"""How long a rank may take to notice that another has died."""

_joined = False
_listener: socket.socket | None = None
_store: Any = None
"""Rank 0 serves the job's store for as long as it lives."""


def location() -> dict[str, Any]:
    """Where Ray put this actor, as `_native.rank_order` takes it."""
    if _joined:
        raise RuntimeError(
            "this actor has already joined a group, which a process can do once: start new actors"
        )
    context = ray.get_runtime_context()
    devices, labels = context.get_accelerator_ids().get("TPU", []), context.get_node_labels()
    if len(devices) > 1:
        raise ValueError(f"a rank drives one device, but this actor holds {len(devices)} TPUs")
    worker: Any = labels.get("ray.io/tpu-worker-id")
    given = _environment.variables()
    return {
        "slice": labels.get("ray.io/tpu-slice-name"),
        "worker": None if worker is None else int(worker),
        "node": context.get_node_id(),
        "device": int(devices[0]) if devices else None,
        "address": ray.util.get_node_ip_address(),
        "variables": {name: given[name] for name in _native.inherited_names() if name in given},
    }


def open_port() -> int:
    """The store takes over this very socket, so nothing can take the port in between."""
    global _listener
    _listener = socket.create_server((ray.util.get_node_ip_address(), 0), backlog=socket.SOMAXCONN)
    return int(_listener.getsockname()[1])


def configure(variables: dict[str, str | None]) -> None:
    global _joined
    plugin = variables.get("TPU_LIBRARY_PATH")
    if plugin and "torch" in sys.modules and _environment.text("TPU_LIBRARY_PATH") != plugin:
        raise RuntimeError(
            "this actor imported torch before it joined, so it cannot load the virtual slice: create it with "
            "runtime_env=tpu_dist.ray.virtual_runtime_env() (in Ray Train, RunConfig's worker_runtime_env)"
        )
    _joined = True
    _environment.set_variables(variables)
    if device := variables.get("TPU_VISIBLE_DEVICES"):
        # Ray hands a killed actor's TPU on while the kernel still holds it, and libtpu opens it only once.
        ray_tpu.wait_for_tpu_vfio_ready(visible_devices=device)
    if "torch" in sys.modules:
        # Importing torch_tpu first switches torch's entry points off. Our `.pth` hook makes up for that,
        # except where this package is not in a site folder, as under a `runtime_env`'s `py_modules`.
        _autoload.activate()


def connect(init_process_group: bool, timeout: float) -> None:
    global _store
    is_virtual = _environment.is_virtual()
    if not (init_process_group or is_virtual or _listener):
        return
    import torch.distributed as dist

    if _listener is not None:
        host, port = _listener.getsockname()
        _store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=_listener.detach()
        )
    if is_virtual and not _environment.has_device():
        # Importing torch makes the device only if the slice's variables were already set.
        from tpu_dist._core import startup

        with _environment.quietly():
            startup.start()
    if init_process_group:
        if not _environment.has_device():
            raise RuntimeError(
                'Ray gave this actor a TPU, but torch finds none: pip install "tpu-dist[tpu]" on every node'
            )
        dist.init_process_group("tpu_dist", timeout=timedelta(seconds=timeout))
        importlib.import_module("tpu_dist.ray.collective")


def run(function: Callable[[], Any]) -> Any:
    """Reading the result of a collective that lost a rank raises the core's error. This raises ours."""
    try:
        return function()
    except RuntimeError as error:
        backend = sys.modules.get("tpu_dist._backend")
        default = backend and backend.default()
        deadline = time.monotonic() + _NOTICE_SECONDS
        while default and type(error) is RuntimeError and time.monotonic() < deadline:
            default.native.check()
            time.sleep(0.05)
        raise
