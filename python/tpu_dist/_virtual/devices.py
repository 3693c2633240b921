"""The devices of a virtual host, as a program sees them."""

import os
import types
from typing import Any

from tpu_dist import _environment
from tpu_dist._core import seams
from tpu_dist._virtual import plugin


def _memory() -> int:
    ranks = _environment.number_if_any("LOCAL_WORLD_SIZE") or 1
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks


def describe_hardware() -> None:
    """The core looks for its chips on the PCI bus, and makes the `tpu` device only if it finds some."""
    host_devices, name = (
        plugin.describe().host_devices,
        f"virtual TPU {_environment.text('TPU_DIST_VIRTUAL')}",
    )
    seams.hardware.get_tpu_device_count = lambda: host_devices
    seams.hardware.get_tpu_device_name = lambda: name
    seams.hardware.get_hbm_bytes_per_device = _memory
    seams.loader.load()


def describe_to_titan(device_module: Any) -> None:
    """The engine keeps no memory statistics, and the core has no properties for an unknown chip."""
    properties = types.SimpleNamespace(total_memory=seams.hardware.get_hbm_bytes_per_device())
    device_module.get_device_properties = lambda device=None: properties
    device_module.memory_stats = lambda device=None: {}
    device_module.reset_peak_memory_stats = lambda: None
