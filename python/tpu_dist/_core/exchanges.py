"""Our own operators, `torch.ops.tpu_dist`, and the permutation that `permute_tensor` becomes."""

import types
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol

from tpu_dist import _backend, _compat, _native
from tpu_dist._core import capacity, operators
from tpu_dist._errors import ArgumentError
from tpu_dist._regions import state
from tpu_dist._tensors import dense


def _ours(name: str, group_name: str) -> _backend.Backend:
    if (backend := _backend.backend_of(group_name)) is None:
        raise ArgumentError(f"{name} needs a tpu_dist group of the job's ranks")
    return backend


@torch.library.custom_op("tpu_dist::permute", mutates_args=())
def permute(tensor: torch.Tensor, targets: list[int], group_name: str) -> torch.Tensor:
    """Member `i` sends its tensor to member `targets[i]`."""
    if tensor.is_complex():
        return torch.view_as_complex(permute(torch.view_as_real(tensor.resolve_conj()), targets, group_name))
    backend = _ours("permute_tensor", group_name)
    call, whole = _native.Permutation(tensor, targets, len(backend.members)), dense(tensor)
    if (result := operators.run_agreed(backend, "collective_permute", call, [whole])) is not None:
        return result
    me, members = backend.members.index(backend.world.rank), range(len(targets))
    given = [whole.numel() * (targets[me] == member) for member in members]
    taken = [whole.numel() * (targets[member] == me) for member in members]
    swapped: torch.Tensor = operators.swap(whole.view(-1), taken, given, group_name)
    return swapped.view(tensor.shape)


@permute.register_fake
def _(tensor: torch.Tensor, targets: list[int], group_name: str) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def _note_inverse(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, targets, ctx.group_name = inputs
    ctx.sources = sorted(range(len(targets)), key=targets.__getitem__)


permute.register_autograd(
    lambda ctx, gradient: (permute(gradient, ctx.sources, ctx.group_name), None, None),
    setup_context=_note_inverse,
)


@torch.library.custom_op("tpu_dist::check_counts", mutates_args=())
def check_counts(kept: torch.Tensor, totals: torch.Tensor, may_drop: bool, group_name: str) -> torch.Tensor:
    """Has `totals` checked once the device has them. It gives `kept` back, so that no compiler drops it."""
    state.refuse_probe("ragged_all_to_all")
    # A fused graph has them checked after its launch.
    if state.tracing is None:
        backend = _ours("ragged_all_to_all", group_name)
        capacity.check_later(backend.native, backend.world.rank, totals.clone(), may_drop)
    return kept.clone()


@check_counts.register_fake
def _(kept: torch.Tensor, *_rest: Any) -> torch.Tensor:
    return torch.empty_like(kept)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_ours(group_name: str) -> bool:
    return _backend.backend_of(group_name) is not None


def _permute_tensor(tensor: torch.Tensor, src_dst: list[int], group: Any, tag: str) -> Any:
    if tensor.device.type == "tpu":
        name, size = _compat.name_and_size(group, tag)
        if _is_ours(name) and sorted(src_dst) == list(range(size)):
            return permute(tensor, list(src_dst), name)
    return _torchs(tensor, src_dst, group, tag)


_torchs = types.FunctionType(funcol.permute_tensor.__code__, vars(funcol))


def take_over_permute_tensor() -> None:
    """The function's body is replaced, since programs import it by name before any group exists."""

    def permute_tensor(self: Any, src_dst: Any, group: Any, tag: str = "") -> Any:
        return _tpu_dist_permute_tensor(self, src_dst, group, tag)  # type: ignore[name-defined]  # noqa: F821

    vars(funcol)["_tpu_dist_permute_tensor"] = _permute_tensor
    funcol.permute_tensor.__code__ = permute_tensor.__code__
