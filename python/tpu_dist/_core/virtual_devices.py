"""The devices of a virtual host, as a program sees them before the runtime starts."""

import os

from tpu_dist import _environment
from tpu_dist._core import seams, virtual_plugin


def _memory() -> int:
    ranks = _environment.number_if_any("LOCAL_WORLD_SIZE") or 1
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks


def describe_hardware() -> None:
    """The core looks for its chips on the PCI bus, and makes the `tpu` device only if it finds some."""
    host_devices, name = (
        virtual_plugin.describe().host_devices,
        f"virtual TPU {_environment.text('TPU_DIST_VIRTUAL')}",
    )
    seams.hardware.get_tpu_device_count = lambda: host_devices
    seams.hardware.get_tpu_device_name = lambda: name
    seams.hardware.get_hbm_bytes_per_device = _memory
    seams.loader.load()
