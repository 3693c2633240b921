"""The exceptions. The extension raises them by name."""

from torch.distributed import DistBackendError

__all__ = [
    "ArgumentError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "DistBackendError",
    "PeerLostError",
]


class CollectiveMismatchError(DistBackendError):
    """The ranks made different calls. The message shows each side's call and source line."""

    __module__ = "tpu_dist"


class CollectiveTimeoutError(DistBackendError):
    """A rank did not arrive in time. The message names it, and says what it did last."""

    __module__ = "tpu_dist"


class PeerLostError(DistBackendError):
    """A rank that the call needs was killed, exited, aborted the group or can no longer be reached."""

    __module__ = "tpu_dist"


class ArgumentError(ValueError, RuntimeError):
    """Wrong arguments; nothing was sent or written. Other backends raise one base or the other."""
