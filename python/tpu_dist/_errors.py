"""The exceptions. The extension raises them by name."""

from torch.distributed import DistBackendError

__all__ = [
    "ArgumentError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "DistBackendError",
    "PeerLostError",
]

BOUNDED = (
    "a tensor has a dimension that torch_tpu's mark_dynamic has bounded, and a collective needs one shape on "
    "every rank. Pad the tensor to its bound, or leave it unmarked"
)


class _Failure(DistBackendError):
    """The extension sets these fields on a plain `DistBackendError` of ours too."""

    ranks: tuple[int, ...] = ()
    """The ranks at fault: those that are missing, lost or failing, or that differ from most others."""
    group: str | None = None
    """The description of the group in which it happened, or else its name."""
    call: str | None = None
    """The call in which it happened, such as `all_reduce`."""
    sequence_number: int | None = None
    """That call's number among the group's collectives on the same device."""


class CollectiveMismatchError(_Failure):
    """The ranks made different calls. The message shows each side's call and source line."""

    __module__ = "tpu_dist"


class CollectiveTimeoutError(_Failure):
    """A rank did not arrive in time. The message names it, and says what it did last."""

    __module__ = "tpu_dist"


class PeerLostError(_Failure):
    """A rank that the call needs was killed, exited, aborted the group or can no longer be reached."""

    __module__ = "tpu_dist"


class ArgumentError(ValueError, RuntimeError):
    """Wrong arguments; nothing was sent or written. Other backends raise one base or the other."""
