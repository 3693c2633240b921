"""Attention over packed documents without TorchTitan's flex and varlen kernels, which need a GPU.

TorchTitan's classes for sliding windows and context parallelism derive from the two that are changed here.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import spmd_types
import torch
from torch import Tensor
from torchtitan.distributed import context_parallel
from torchtitan.distributed.parallelism_context import MeshAxisName
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import attention, cp_attention

from tpu_dist import _patches
from tpu_dist._tiled_attention import attend, reach_of

_KERNELS = (attention.FlexInnerAttention, attention.VarlenInnerAttention)


@dataclasses.dataclass(frozen=True)
class Visible:
    """Takes the place of a mask: each query sees the keys from `first` to `last`."""

    first: Tensor
    last: Tensor
    behind: int
    """The most keys before itself that a query sees."""
    reach: list[int]
    keys: int
    key_order: Tensor | None = None
    """Puts gathered keys back in the order of their tokens."""


@dataclasses.dataclass(frozen=True)
class Documents:
    """Takes the place of varlen's offsets, in tensors whose shapes do not depend on the documents."""

    first: Tensor
    """For each token, the first of its document."""
    last: Tensor
    max_k: int
    """No document is longer."""

    def visible(self, left: int, right: int) -> Visible:
        """Each token sees so many before and after it in its document, or with -1 all of them."""
        tokens = len(self.first)
        behind, ahead = (self.max_k - 1 if side < 0 else min(side, self.max_k - 1) for side in (left, right))
        own = torch.arange(tokens, dtype=torch.int32, device=self.first.device)
        first = torch.maximum(self.first, own - behind)
        last = torch.minimum(self.last, own + ahead) if ahead else own
        return Visible(first, last, behind, _reach(range(tokens), behind, ahead, tokens), tokens)

    # Flux derives its own offsets through these two.
    @property
    def cu_seq_k(self) -> Tensor:
        return torch.constant_pad_nd(self.last.cpu().unique() + 1, (1, 0))

    def _replace(self, **fields: Any) -> Any:
        offsets = self.cu_seq_k
        return attention.VarlenAttentionMetadata(offsets, offsets, self.max_k, self.max_k)._replace(**fields)


def _reach(tokens: Sequence[int], behind: int, ahead: int, keys: int) -> list[int]:
    """`tokens` are the queries' places in the microbatch."""
    own = reach_of(tokens, tokens)
    return [min(end + ahead, keys) if at % 2 else max(end - behind, 0) for at, end in enumerate(own)]


def _varlen_window(size: Any) -> tuple[int, int]:
    is_pair = isinstance(size, (tuple, list)) and len(size) == 2
    if not is_pair or not all(isinstance(side, int) and side >= -1 for side in size):
        raise ValueError(f"window_size must be (left, right), each a number of tokens or -1, not {size!r}")
    return size[0], size[1]


def _sliding_window(size: Any) -> tuple[int, int]:
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"window_size counts the token itself, so it must be at least 1, not {size!r}")
    return size - 1, 0


def _describe_documents(
    _config: Any, positions: Tensor, *, max_context_length: int | None = None, **_limits: Any
) -> Documents:
    """A document begins where the position is 0. Varlen layers share this, whatever their windows."""
    tokens = len(positions)
    with spmd_types.no_typecheck():
        numbers = (positions == 0).cumsum(0, dtype=torch.int32)
        first = torch.searchsorted(numbers, numbers, out_int32=True)
        last = torch.searchsorted(numbers, numbers, right=True, out_int32=True) - 1
        # Each bound costs compiles, so there are only two. Nothing holds a data loader to the first.
        longest = min(max_context_length or tokens, tokens)
        if longest < tokens and int((last - first).max()) >= longest:
            longest = tokens
    return Documents(first, last, longest)


def _describe_causal(config: Any, positions: Tensor, **limits: Any) -> Visible:
    with spmd_types.no_typecheck():
        return _describe_documents(config, positions, **limits).visible(-1, 0)


def _describe_sliding(config: Any, positions: Tensor, **limits: Any) -> Visible:
    with spmd_types.no_typecheck():
        return _describe_documents(config, positions, **limits).visible(*_sliding_window(config.window_size))


def _between_offsets(metadata: Any, left: int, right: int, device: torch.device) -> Visible:
    """For offsets that a model made itself. A sequence's last query stands at its last key."""
    of_queries, of_keys = metadata.cu_seq_q.cpu().long(), metadata.cu_seq_k.cpu().long()
    if of_queries.shape != of_keys.shape or any(
        offsets[0] != 0 or (offsets.diff() < 0).any() for offsets in (of_queries, of_keys)
    ):
        raise ValueError("cu_seq_q and cu_seq_k must be equally long, begin at 0 and never fall")
    sequence = torch.repeat_interleave(of_queries.diff())
    first, last = of_keys[sequence], of_keys[sequence + 1] - 1
    own = torch.arange(len(sequence), device="cpu") + (of_keys - of_queries)[sequence + 1]
    first = first if left < 0 else torch.maximum(first, own - left)
    last = last if right < 0 else torch.minimum(last, own + right)
    if (first > last).any():
        raise ValueError(f"with these offsets and window_size={(left, right)}, some queries see no key")
    keys, reach = int(of_keys[-1]), reach_of(first.tolist(), last.tolist())
    return Visible(first.int().to(device), last.int().to(device), keys - 1, reach, keys)


def _describe_own_part(visible: Visible, *, permutation: Tensor | None) -> Visible:
    """With context parallelism a rank has some of the queries, in the load balancer's order, and all keys."""
    group = spmd_mesh_group(MeshAxisName.CP)
    with spmd_types.no_typecheck():
        order = visible.last if permutation is None else permutation[0]
        own = order.chunk(group.size())[group.rank()]
        share = range(len(own) * group.rank(), len(own) * (group.rank() + 1))
        reach = _reach(share if permutation is None else own.tolist(), visible.behind, 0, visible.keys)
        key_order = None if permutation is None else order.argsort()
        return dataclasses.replace(
            visible, first=visible.first[own], last=visible.last[own], reach=reach, key_order=key_order
        )


def _refuse_statistics(kernel: Any, name: str) -> None:
    if getattr(kernel, "_process_aux", None) not in (None, attention.FlexInnerAttention._process_aux):
        raise ValueError(f"{name} reads flex attention's own statistics, which needs a GPU")


def _visible_to(kernel: Any, metadata: Any, device: torch.device) -> Visible:
    if isinstance(kernel, attention.VarlenInnerAttention):
        window = _varlen_window(kernel.window_size)
        if isinstance(metadata, Documents):
            return metadata.visible(*window)
        if isinstance(metadata, attention.VarlenAttentionMetadata):
            return _between_offsets(metadata, *window, device)
    elif isinstance(metadata, Visible):
        return metadata
    raise NotImplementedError(
        f"{type(kernel).__name__} was given a {type(metadata).__name__} as its mask, which needs a GPU: "
        "give it what its config's build_attention_metadata makes"
    )


# TorchTitan's sharding rules find the arguments by these names.
def _forward(
    self: Any,
    q_THK: Tensor,
    k_THK: Tensor,
    v_THV: Tensor,
    *,
    attention_metadata: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
    out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    **options: Any,
) -> Tensor:
    name = type(self).__name__
    _refuse_statistics(type(self), name)
    if given := [option for option, value in options.items() if value is not None]:
        raise NotImplementedError(f"{name} was given {', '.join(given)}, which attention on a TPU lacks")
    if q_THK.size(1) % k_THK.size(1):
        raise ValueError(f"{name} cannot share {k_THK.size(1)} key heads among {q_THK.size(1)} query heads")
    with spmd_types.no_typecheck():
        visible = _visible_to(self, attention_metadata, q_THK.device)
        if (len(visible.first), visible.keys) != (len(q_THK), len(k_THK)):
            raise ValueError(
                f"{name} was given {len(q_THK)} queries and {len(k_THK)} keys, but its attention_metadata "
                f"describes {len(visible.first)} and {visible.keys}"
            )
        if visible.key_order is not None:
            k_THK, v_THV = (tensor.index_select(0, visible.key_order) for tensor in (k_THK, v_THV))
        q, k, v = (tensor.transpose(0, 1).unsqueeze(0).to(v_THV.dtype) for tensor in (q_THK, k_THK, v_THV))
        scale = q.size(-1) ** -0.5 if scale is None else scale
        results = attend(q, k, v, visible.first, visible.last, visible.reach, scale)
        out, log_sum = (result.squeeze(0).transpose(0, 1) for result in results)
    if spmd_types.is_type_checking():
        kind, partition = spmd_types.get_local_type(q_THK), spmd_types.get_partition_spec(q_THK)
        spmd_types.assert_type(out, kind, partition)
        spmd_types.assert_type(log_sum, kind, partition and spmd_types.PartitionSpec(*partition[:-1]))
    return out.to(q_THK.dtype) if out_transform is None else out_transform(out.to(q_THK.dtype), log_sum)


_DESCRIPTIONS = {
    attention.FlexInnerAttention: _describe_causal,
    attention.SlidingWindowFlexInnerAttention: _describe_sliding,
    attention.VarlenInnerAttention: _describe_documents,
}


def install() -> None:
    for kernel in _KERNELS:
        kernel.forward = _forward
    for kernel, describe in _DESCRIPTIONS.items():
        kernel.Config.build_attention_metadata = describe
    cp_attention.AllGatherKVFlex.prepare_cp_metadata = staticmethod(_describe_own_part)


def balance_by_position(parallelism: Any) -> None:
    """The other load balancer reads flex attention's block mask. The order of tokens changes no result."""
    balancer = parallelism.context_parallel_load_balancer
    if isinstance(balancer, context_parallel.PTRRFlexAttentionCPLoadBalancer.Config):
        parallelism.context_parallel_load_balancer = context_parallel.HeadTailCPLoadBalancer.Config()


def use_masked_attention(model: Any) -> None:
    """Replaces flex and varlen attention in this process, and checks that a config needs no other kind.

    It works on any device.
    """
    _patches.apply(_patches.TITAN_ATTENTION)
    # Latent attention holds the kernel that it runs.
    for path, config, _parent, _field in model.traverse(attention.InnerAttention.Config, recurse=True):
        kind, name = type(config), f"{path}, a {type(config).__qualname__},"
        needs_a_gpu = kind.__module__.startswith("torchtitan.") or issubclass(config._owner, _KERNELS)
        if (
            needs_a_gpu
            and kind.build_attention_metadata not in _DESCRIPTIONS.values()
            and not hasattr(config, "inner_attention")
        ):
            raise ValueError(f"{name} has a mask or a kernel of its own, which needs a GPU")
        _refuse_statistics(config._owner, name)
        if isinstance(config, attention.VarlenInnerAttention.Config):
            _varlen_window(config.window_size)
        elif isinstance(config, attention.SlidingWindowFlexInnerAttention.Config):
            _sliding_window(config.window_size)
