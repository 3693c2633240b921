"""`scaled_dot_product_attention` on DTensors, and in torch's `context_parallel`.

The core turns it into torch's "overrideable" operator, which DTensor has no rule for, or on a TPU into
"cudnn", with results that do not fit DTensor's rule.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor._utils import compute_global_tensor_info

from tpu_dist._compat import by_name

CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"
_aten = torch.ops.aten
_PLAIN = (
    _aten._scaled_dot_product_fused_attention_overrideable.default,
    _aten._scaled_dot_product_fused_attention_overrideable_backward.default,
)
_MOSAIC = (
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_cudnn_attention_backward.default,
)
_SHARDED_ALIKE = ("query", "key", "value", "grad_out", "out", "logsumexp")
_TOKENS = 2


def _local(tensor: Any, like: DTensor, placements: Sequence[Placement]) -> Any:
    """This rank's part. A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        tensor = _global(tensor, like, [Replicate()] * len(placements))
    wanted = DTensorSpec(tensor.device_mesh, tuple(placements), tensor._spec.tensor_meta)
    return redistribute_local_tensor(tensor._local_tensor, tensor._spec, wanted)


def _global(local: Tensor, like: DTensor, placements: Sequence[Placement]) -> DTensor:
    shape, strides = compute_global_tensor_info(local, like.device_mesh, placements)
    meta = TensorMeta(torch.Size(shape), tuple(strides), local.dtype)
    return DTensor(local, DTensorSpec(like.device_mesh, tuple(placements), meta), requires_grad=False)


def _placements(query: DTensor, key: Tensor) -> list[Placement]:
    """The query's, where they cut the batch or the heads of both tensors evenly. The rest is replicated."""
    ways, placements = [1] * query.dim(), list[Placement]()
    for size, placement in zip(query.device_mesh.shape, query.placements, strict=True):
        dim = placement.dim if type(placement) is Shard else query.dim()
        if dim < query.dim() - 2 and not any(each.size(dim) % (ways[dim] * size) for each in (query, key)):
            ways[dim] *= size
            placements.append(placement)
        else:
            placements.append(Replicate())
    return placements


def _for_mask(placement: Placement, mask: Tensor, query: Tensor) -> Placement:
    dim = placement.dim - query.dim() + mask.dim() if isinstance(placement, Shard) else -1
    return Shard(dim) if dim >= 0 and mask.size(dim) > 1 else Replicate()


def _on_shards(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Batches and heads are independent, so each rank runs the core's kernel on its own."""
    call = by_name(operator, args, kwargs)
    query, mask = call["query"], call.get("attn_bias")
    if not all(isinstance(call[name], DTensor) for name in ("query", "key", "value")):
        raise TypeError(
            "scaled_dot_product_attention: the query, key and value must all be DTensors, or none"
        )
    placements = _placements(query, call["key"])
    call |= {name: _local(call[name], query, placements) for name in _SHARDED_ALIKE if name in call}
    if mask is not None:
        call["attn_bias"] = _local(mask, query, [_for_mask(each, mask, query) for each in placements])
    results = operator(**call)
    if "grad_out" not in call:
        return (*(_global(result, query, placements) for result in results[:2]), *results[2:])
    # The core takes another way for a mask that needs a gradient.
    return (*(_global(result, query, placements) for result in results[:3]), *[None] * len(results[3:]))


def shard() -> None:
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    handlers.update(dict.fromkeys((*_PLAIN, *_MOSAIC), _on_shards))


def _visible(query: Tensor, key: Tensor, is_causal: bool, scale: float | None) -> tuple[Any, ...]:
    from tpu_dist._tiled_attention import reach_of

    tokens, keys = query.size(_TOKENS), key.size(_TOKENS)
    index = torch.arange(tokens, dtype=torch.int32, device=query.device)
    last = index if is_causal else torch.full_like(index, keys - 1)
    reach = reach_of([0] * tokens, range(tokens) if is_causal else [keys - 1] * tokens)
    return torch.zeros_like(index), last, reach, query.size(-1) ** -0.5 if scale is None else scale


def _step(query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, scale: float | None) -> Any:
    from tpu_dist._tiled_attention import attend

    return attend(query, key, value, *_visible(query, key, is_causal, scale))


def _step_backward(*, is_causal: bool, scale: float | None, **tensors: Tensor) -> Any:
    from tpu_dist._tiled_attention import attend_backward

    gradient, *saved = (tensors[name] for name in ("grad_out", "out", "logsumexp", "query", "key", "value"))
    visible = _visible(tensors["query"], tensors["key"], is_causal, scale)
    return attend_backward(gradient, torch.zeros_like(tensors["logsumexp"]), *saved, *visible)


def _in_a_ring(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch's ring merges its steps by their log-sum-exp, which the core's kernel does not return."""
    call, ring = by_name(operator, args, kwargs), sys.modules[CONTEXT_PARALLEL]
    query, placements = call["query"], (Shard(_TOKENS),)
    if query.placements != placements:
        return _on_shards(operator, args, kwargs)
    if call.get("dropout_p"):
        raise NotImplementedError("context_parallel has no dropout in attention on a TPU: use dropout_p=0")
    if call.get("attn_bias") is not None:
        raise NotImplementedError("context_parallel takes no attn_mask, on a TPU as on a GPU: use is_causal")
    local = {name: _local(call[name], query, placements) for name in _SHARDED_ALIKE if name in call}
    local |= {"is_causal": call.get("is_causal", False), "scale": call.get("scale")}
    where = (query.device_mesh.get_group(), _TOKENS)
    if "grad_out" in call:
        gradients = ring._templated_ring_attention_backward(
            *where, _step_backward, grad_out_name="grad_out", **local
        )
        return (*(_global(each, query, placements) for each in gradients), *[None] * (operator is _PLAIN[1]))
    out, log_sum = (
        _global(each, query, placements) for each in ring._templated_ring_attention(*where, _step, **local)
    )
    return out, log_sum, None, None, 0, 0, None, None, None


def join_rings() -> None:
    handlers = sys.modules[CONTEXT_PARALLEL].custom_ops
    for operator in (*_PLAIN, *_MOSAIC):
        handlers[operator] = _in_a_ring
