"""This process's counters and times."""

import ctypes
import os

from tpu_dist import _environment, _native


class _Traffic(ctypes.Structure):
    _fields_ = (("tcp_bytes", ctypes.c_uint64), ("dcn_bytes", ctypes.c_uint64))


def _virtual_traffic() -> _Traffic:
    """What the virtual slice has sent for the device. It is a library of its own, with its own counts."""
    try:
        plugin = ctypes.CDLL(_environment.required("TPU_LIBRARY_PATH"), mode=os.RTLD_NOLOAD)
        read = plugin.tpu_dist_virtual_traffic
    except (ValueError, OSError, AttributeError):
        return _Traffic()
    read.restype = _Traffic
    traffic: _Traffic = read()
    return traffic


def stats() -> dict[str, float]:
    """Counts and times since the process started.

    `device_calls`, `ring_calls` and `host_calls` are calls by route. `modules_compiled` is the skinny
    modules. `transferred_bytes` is what messages and rings have sent from this device to others.
    `graphs_fused` and `graphs_split` are compiled graphs that hold collectives. `votes_won` and `votes_lost`
    are calls that asked for the device. `local_verdicts` are the votes and checks that were settled in shared
    memory, without rank 0. `staged_bytes` is what the host route has copied off and onto a TPU.
    `tcp_bytes` is the payload sent to other hosts, and `dcn_bytes` the part of it that went to other slices;
    what a real TPU sends by itself is not counted.

    `host_seconds`, `device_seconds` and `message_seconds` are the time in collectives, by route, and in waits
    for messages. The device's is estimated from a sample. `staging_seconds` is the wait for staged inputs.
    """
    counts, virtual = dict(_native.stats()), _virtual_traffic()
    counts["tcp_bytes"] += virtual.tcp_bytes
    counts["dcn_bytes"] += virtual.dcn_bytes
    return counts | dict(_native.times())
