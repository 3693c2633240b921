"""What the process group needs to know of the program's threads."""

import threading
import warnings

import torch

MAIN = threading.main_thread().ident
_others: set[int] = set()
_others_use_the_device = False


def note_caller() -> None:
    """Notes a call from a thread other than the main one. Autograd's works in step with the main one."""
    if torch._C._current_graph_task_id() == -1:
        _others.add(threading.get_ident())


def note_device_user() -> None:
    """Every member makes a call on `tpu` tensors, so unlike other calls these tell all ranks the same."""
    global _others_use_the_device
    _others_use_the_device |= threading.get_ident() in _others


def others_use_the_device() -> bool:
    return _others_use_the_device


def is_only_thread() -> bool:
    """Whether no other thread could make a call. A daemon that has made none is taken to be a helper."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(thread.daemon and thread.ident not in _others for thread in others)


def warn(message: str) -> None:
    warnings.warn(f"tpu_dist: {message}", stacklevel=1)
