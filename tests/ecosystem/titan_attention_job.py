"""TorchTitan's attention classes under the adapter, against plain float64, in one process with one device."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import tpu_dist.titan
from torch.nn.attention.flex_attention import create_block_mask
from torchtitan.models.common.attention import attention
from torchtitan.models.common.attention.mla import MLAAttention
from torchtitan.models.flux import model as flux
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from tpu_dist import _tiled_attention

Flex, Varlen = attention.FlexInnerAttention.Config, attention.VarlenInnerAttention.Config
Sliding = attention.SlidingWindowFlexInnerAttention.Config
LENGTHS = [150, 1, 60, 189]
SINKS = torch.tensor([-1.0, 0.0, 2.0, 5.0])


def mask_of(query_lengths, key_lengths, left, right):
    """As in FlashAttention, a sequence's last query stands at its last key."""

    def block(queries, keys):
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        return ((ahead >= -left) | (left == -1)) & ((ahead <= right) | (right == -1))

    return torch.block_diag(*map(block, query_lengths, key_lengths))


def plain(query, key, value, mask, scale, has_sinks):
    """A sink is one more key, with a fixed score and a value of zero."""
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    scores = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~mask, -torch.inf)
    sinks = SINKS.double() if has_sinks else torch.full((4,), -torch.inf).double()
    weights = torch.cat([scores, sinks[:, None, None].expand(4, len(query), 1)], 2).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], value)


def compare(config, metadata, mask, device, scale=None, has_sinks=False, dtype=torch.float32):
    generator, (queries, keys) = torch.Generator().manual_seed(0), mask.shape
    shapes = [(queries, 4, 8), (keys, 2, 8), (keys, 2, 6), (queries, 4, 6)]
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def with_gradients(attend, *inputs):
        leaves = [each.detach().requires_grad_() for each in inputs[:3]]
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]

    def sink(out, log_sum):
        return out * (log_sum - SINKS.to(device)).sigmoid()[..., None]

    options = {"scale": scale, "enable_gqa": True, "out_transform": sink if has_sinks else None}
    # Each block of queries is then a tile, so a key beyond its reach would be missed.
    with mock.patch.object(_tiled_attention, "TILE_SCORES", 1 if device == "cpu" else 1 << 20):
        got = with_gradients(
            lambda *leaves: config.build()(*leaves, attention_metadata=metadata, **options),
            *(each.to(device) for each in tensors),
        )
    wanted = with_gradients(
        lambda *leaves: plain(*leaves, mask, 8**-0.5 if scale is None else scale, has_sinks),
        *(each.double() for each in tensors),
    )
    assert {each.dtype for each in got} == {dtype}
    # A pass through bf16 would be a hundred times further off than float32 may be.
    tolerance = 2e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(
        [each.cpu().double() for each in got],
        wanted,
        rtol=tolerance,
        atol=tolerance,
        msg=lambda text: f"{config} on {device}: {text}",
    )


def described(config, device="cpu", longest=200):
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    return config.build_attention_metadata(positions.to(device), max_context_length=longest)


def windows():
    # Varlen layers share the first one's metadata, whatever their windows.
    shared = described(Varlen(window_size=(3, 0)))
    for window in itertools.product((-1, 0, 1, 140, 500), repeat=2):
        compare(Varlen(window_size=window), shared, mask_of(LENGTHS, LENGTHS, *window), "cpu")
    flex = [(Flex(), -1), *((Sliding(window_size=size), size - 1) for size in (1, 2, 141, 500))]
    for config, left in flex:
        compare(config, described(config), mask_of(LENGTHS, LENGTHS, left, 0), "cpu")


def options_and_types_on_the_device():
    for window, options in [
        ((-1, -1), {}),
        ((20, 7), {"scale": 0.1, "has_sinks": True}),
        ((-1, -1), {"dtype": torch.bfloat16}),
    ]:
        config = Varlen(window_size=window)
        compare(config, described(config, "tpu"), mask_of(LENGTHS, LENGTHS, *window), "tpu", **options)


def documents_longer_than_the_context():
    for (config, right), longest in itertools.product(
        [(Flex(), 0), (Varlen(), 0), (Varlen(window_size=(-1, -1)), -1)], (None, 188, 189, 10)
    ):
        compare(config, described(config, longest=longest), mask_of(LENGTHS, LENGTHS, -1, right), "cpu")


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device)


def offsets_of_the_models_own():
    keys = [150, 40, 61, 300]
    for device, window in [("tpu", (9, 3)), ("cpu", (-1, -1)), ("cpu", (-1, 0)), ("cpu", (0, -1))]:
        # Offsets of a fixed shape end in empty sequences.
        both = (offsets([*lengths, 0, 0], device) for lengths in (LENGTHS, keys))
        metadata = attention.VarlenAttentionMetadata(*both, 189, 300)
        compare(Varlen(window_size=window), metadata, mask_of(LENGTHS, keys, *window), device)
    config = Varlen(window_size=(-1, -1))
    for device, shards in (("tpu", 1), ("cpu", 2)):
        with mock.patch.object(flux, "spmd_mesh_size", return_value=shards):
            metadata = flux._get_attention_metadata(config, 4, 100, device=device)
        compare(config, metadata, mask_of([100] * 4, [100 * shards] * 4, -1, -1), device)


def refused_calls():
    def call(config, metadata, key_heads=2, keys=400, **options):
        key = torch.ones(keys, key_heads, 8)
        config.build()(torch.ones(400, 6, 8), key, key, attention_metadata=metadata, **options)

    for config in (Flex(), Varlen()):
        for option in ("score_mod", "softcap", "sinks", "dropout_p", "is_causal", "window_size"):
            with pytest.raises(NotImplementedError, match=option):
                call(config, described(config), **{option: 0})
        with pytest.raises(ValueError, match="heads"):
            call(config, described(config), key_heads=4)
        with pytest.raises(ValueError, match="800 keys"):
            call(config, described(config), keys=800)
    own_mask = create_block_mask(lambda b, h, query, key: query <= key, 1, None, 400, 400, device="cpu")
    for config, metadata in [(Flex(), own_mask), (Flex(), None), (Varlen(), described(Flex()))]:
        with pytest.raises(NotImplementedError, match="mask"):
            call(config, metadata)
    with pytest.raises(ValueError, match="statistics"):
        call(QKClipFlexInnerAttention.Config(), described(Flex()))
    for queries, keys, reason in [([399], [400], "400 queries"), ([300, 100], [100, 300], "no key")]:
        with pytest.raises(ValueError, match=reason):
            call(Varlen(), attention.VarlenAttentionMetadata(offsets(queries), offsets(keys), 400, 400))


class OwnMask(attention.FlexInnerAttention):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Flex):
        def build_attention_metadata(self, positions, **limits):
            raise AssertionError("it needs a GPU")


def refused_configs():
    llama, deepseek = llama3_debugmodel(seq_len=64).model, deepseek_v3_debugmodel(seq_len=64).model
    latent = deepseek.layers[-1].attention.inner_attention
    assert isinstance(latent, MLAAttention.Config)
    for model, parent in [(llama, llama.layers[-1].attention), (deepseek, latent)]:
        for config, reason in [
            (OwnMask.Config(), "mask"),
            (QKClipFlexInnerAttention.Config(), "statistics"),
            (Sliding(window_size=0), "window_size"),
            (Varlen(window_size=(-2, 0)), "window_size"),
            (Varlen(window_size=5), "window_size"),
        ]:
            parent.inner_attention = config
            with pytest.raises(ValueError, match=reason):
                tpu_dist.titan.use_masked_attention(model)
        parent.inner_attention = Varlen(window_size=(-1, -1))
        tpu_dist.titan.use_masked_attention(model)


def precision():
    """`adapt` turns CUDA graphs off, and leaves the rest of these recipes and torch's own settings alone."""

    def state(config):
        settings = torch.get_default_dtype(), torch.get_float32_matmul_precision()
        return config.to_dict(), settings, torch.is_autocast_enabled("tpu")

    types = itertools.product(("bfloat16", "float32"), repeat=3)
    for make, chosen in itertools.product((llama3_debugmodel, deepseek_v3_debugmodel), types):
        config = make(seq_len=64)
        training = config.training
        training.dtype, training.mixed_precision_param, training.mixed_precision_reduce = chosen
        training.disable_cuda_graphs = True
        training.cuda_graph_per_microbatch_group = config.optim.enable_cuda_graph = False
        before = state(config)
        assert state(tpu_dist.titan.adapt(config)) == before


def main():
    # This comes first, since only the first call of `adapt` installs the adapter.
    precision()
    refused_configs()
    refused_calls()
    windows()
    documents_longer_than_the_context()
    offsets_of_the_models_own()
    options_and_types_on_the_device()
    print("all checks hold")


main()
