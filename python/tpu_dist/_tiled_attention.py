"""Attention on a tile of queries at a time, in plain operations, on any device.

Each query sees one run of keys, which covers causal masks, packed documents and windows on either side. No
mask or score exists for more than a tile, and the backward pass computes them again. It also gives the true
log-sum-exp of the scores, which a ring needs, and which the core's own kernel does not return.

Queries are `[batch, heads, tokens, size]`. Keys and values may have fewer heads.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

TILE_SCORES = 1 << 27
"""The most scores in a tile (512 MiB of them), unless `BLOCK` queries have more."""
BLOCK = 128
"""A tile is a whole number of blocks of queries."""
_FEW_ROWS = 1024
"""A launch for fewer queries than this would cost more than the masked scores that it saves."""


def reach_of(first: Sequence[int], last: Sequence[int]) -> list[int]:
    """The start and the end of the keys that each block of queries may see, given each query's bounds."""
    blocks = range(0, len(last), BLOCK)
    return [end for at in blocks for end in (min(first[at : at + BLOCK]), max(last[at : at + BLOCK]) + 1)]


def _tiles(query: Tensor, reach: list[int]) -> Iterator[tuple[slice, slice]]:
    """The queries and the keys of each tile. More queries than any one sees keys would be mostly masked."""
    starts, ends = reach[::2], reach[1::2]
    most_rows = max([_FEW_ROWS, *(end - start for start, end in zip(starts, ends, strict=True))])

    def keys(first: int, stop: int) -> slice:
        return slice(min(starts[first:stop]), max(ends[first:stop]))

    def fits(first: int, stop: int) -> bool:
        rows, seen = (stop - first) * BLOCK, keys(first, stop)
        scores = query.size(0) * query.size(1) * rows * (seen.stop - seen.start)
        return rows < most_rows + BLOCK and scores <= TILE_SCORES

    first = 0
    for stop in range(1, len(starts) + 1):
        if stop == len(starts) or not fits(first, stop + 1):
            yield slice(first * BLOCK, stop * BLOCK), keys(first, stop)
            first = stop


@contextlib.contextmanager
def _one_launch(like: Tensor) -> Iterator[list[Tensor]]:
    """Has the core compile the body as one module, whose results the body lists."""
    results: list[Tensor] = []
    if like.device.type != "tpu":
        yield results
        return
    from tpu_dist._core import seams

    is_eager = seams.modes._get_eager_mode() == seams.modes.DEFER_NEVER
    seams.modes._push_eager_mode(seams.modes.DEFER_AND_FUSE if is_eager else seams.modes._get_eager_mode())
    try:
        yield results
    finally:
        seams.modes._pop_eager_mode()
    if is_eager:
        seams.sync.synchronize(results, wait=False)


def _by_key_head(rows: Tensor, key: Tensor) -> Tensor:
    """Puts the rows of the query heads that share a key head one after another."""
    return rows.reshape(key.size(0), key.size(1), -1, rows.size(-1))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float32 at least, from operands in the narrow type that a TPU's matrix unit takes."""
    if left.device.type == "tpu" and right.dtype in (torch.bfloat16, torch.float16):
        flat: Tensor = torch.bmm(
            left.to(right.dtype).flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32
        )
        return flat.reshape(*left.shape[:2], *flat.shape[1:])
    wide = torch.promote_types(right.dtype, torch.float32)
    return left.to(wide) @ right.to(wide)


def _scores(query: Tensor, key: Tensor, first: Tensor, last: Tensor, keys: slice, scale: float) -> Tensor:
    index = torch.arange(keys.start, keys.stop, dtype=first.dtype, device=first.device)
    is_hidden = (index < first[:, None]) | (index > last[:, None])
    scores = _product(_by_key_head(query, key), key.mT) * scale
    return scores.reshape(*query.shape[:3], -1).masked_fill(is_hidden, -math.inf)


def _forward_tile(query: Tensor, key: Tensor, value: Tensor, *mask: Any) -> list[Tensor]:
    scores = _scores(query, key, *mask)
    log_sum = scores.logsumexp(-1, keepdim=True)
    out = _product(_by_key_head((scores - log_sum).exp(), key), value)
    return [out.reshape(*query.shape[:3], -1).to(query.dtype), log_sum.squeeze(-1)]


def _backward_tile(
    gradient: Tensor, out: Tensor, log_sum: Tensor, log_sum_gradient: Tensor, inputs: list[Tensor], *mask: Any
) -> list[Tensor]:
    (query, key, value), scale = inputs, mask[-1]
    weights = _by_key_head((_scores(query, key, *mask) - log_sum[..., None]).exp(), key)
    offset = (gradient.to(log_sum.dtype) * out).sum(-1) - log_sum_gradient
    gradient = _by_key_head(gradient, key)
    of_scores = weights * (_product(gradient, value.mT) - _by_key_head(offset[..., None], key)) * scale
    of_query = _product(of_scores, key).reshape(query.shape).to(query.dtype)
    return [of_query, _product(of_scores.mT, _by_key_head(query, key)), _product(weights.mT, gradient)]


# These are operators so that torch.compile cannot keep the forward pass's scores for the backward one.
@torch.library.custom_op("tpu_dist::tiled_attention", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, last: Tensor, reach: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """Query i sees the keys from `first[i]` to `last[i]`, at least one, within `reach_of`'s bounds. Gives the
    output and the log-sum-exp."""
    parts = []
    for rows, keys in _tiles(query, reach):
        with torch._C._DisableAutocast(), _one_launch(query) as results:
            inputs = (query[:, :, rows], key[:, :, keys], value[:, :, keys])
            results += _forward_tile(*inputs, first[rows], last[rows], keys, scale)
        parts.append(results)
    out, log_sum = (torch.cat(column, 2).contiguous() for column in zip(*parts, strict=True))
    return out, log_sum


@torch.library.custom_op("tpu_dist::tiled_attention_backward", mutates_args=())
def attend_backward(
    gradient: Tensor,
    log_sum_gradient: Tensor,
    out: Tensor,
    log_sum: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    last: Tensor,
    reach: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, the key and the value."""
    of_query, sums = [], [tensor.new_zeros(tensor.shape, dtype=log_sum.dtype) for tensor in (key, value)]
    for rows, keys in _tiles(query, reach):
        with torch._C._DisableAutocast(), _one_launch(query) as results:
            saved = [tensor[:, :, rows] for tensor in (gradient, out, log_sum, log_sum_gradient)]
            inputs = [query[:, :, rows], key[:, :, keys], value[:, :, keys]]
            own, *shared = _backward_tile(*saved, inputs, first[rows], last[rows], keys, scale)  # type: ignore[arg-type]
            around = (0, 0, keys.start, key.size(2) - keys.stop)
            sums = [
                total + torch.constant_pad_nd(part, around) for total, part in zip(sums, shared, strict=True)
            ]
            results += [own, *sums]
            # The core computes whatever is still referred to.
            del shared
        of_query.append(own)
    return torch.cat(of_query, 2).contiguous(), sums[0].to(key.dtype), sums[1].to(value.dtype)


@attend.register_fake
def _fake(query: Tensor, key: Tensor, value: Tensor, *_mask: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:3], value.size(3)), query.new_empty(query.shape[:3], dtype=wide)


@attend_backward.register_fake
def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in args[4:7])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.constants = inputs[5:]


def _differentiate(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return (*attend_backward(*gradients, *ctx.saved_tensors, *ctx.constants), None, None, None, None)


attend.register_autograd(_differentiate, setup_context=_save)
