"""What TorchTitan's small recipes do not reach, on one slice of four devices."""

import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import tpu_dist.titan
from spmd_types import MeshAxis
from torch.distributed.tensor import Shard, distribute_tensor
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext
from torchtitan.models.common.decoder import Decoder
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention
from torchtitan_recipes.tests.models.gpt_oss import gpt_oss_debugmodel, gpt_oss_debugmodel_flex
from tpu_dist import _tiled_attention
from tpu_dist.titan import _attention, _experts, _lockstep


def windows(recipe):
    """GPT-OSS alternates between a window of 128 tokens and whole documents."""
    model, index = recipe(seq_len=300).model, torch.arange(600)
    positions, distance = index % 300 - 20 * (index >= 320), index[:, None] - index
    tpu_dist.titan.use_masked_attention(model)
    described = Decoder._get_attention_metadata(
        types.SimpleNamespace(config=model), positions.to("tpu"), max_context_length=300
    )
    leaves = torch.randn(3, 600, 2, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    for layer, window in zip(model.layers, (128, 600), strict=False):
        kernel = layer.attention.inner_attention.build()
        with (
            mock.patch.object(_tiled_attention, "TILE_SCORES", 150_000),
            mock.patch.object(_attention, "attend", wraps=_attention.attend) as attend,
        ):
            got = kernel.forward(*leaves.to("tpu"), attention_metadata=described[type(kernel)])
        mask = (distance >= 0) & (distance <= positions[:, None]) & (distance < window)
        wanted = torch.nn.functional.scaled_dot_product_attention(*leaves.transpose(1, 2), mask)
        torch.testing.assert_close(got.cpu(), wanted.transpose(0, 1), rtol=1e-4, atol=1e-5)
    # No key further back than a document's length is looked at.
    assert attend.call_args.args[5][-2:] == [512 - 299, 600]
    model.layers[0].attention.inner_attention = QKClipFlexInnerAttention.Config()
    with pytest.raises(ValueError, match="statistics"):
        tpu_dist.titan.use_masked_attention(model)


def axes(context):
    mesh = context.get_mesh(["dp", "tp"])
    assert mesh.mesh.flatten().tolist() != [0, 1, 2, 3]
    found = [MeshAxis.of(mesh.get_group(name)) for name in ("dp", "tp")]
    assert found == [MeshAxis.of(2, 2), MeshAxis.of(2, 1)]


def room(context):
    """One rank's tokens all go to one expert, and so do its neighbour's."""
    mesh = context.get_mesh("ep")
    is_busy = 0 in mesh.mesh.tolist()
    with mock.patch.object(_experts, "spmd_sparse_mesh", lambda: context.get_mesh(["edp_shard", "ep"])):
        for counts, wanted in (([5, 5, 5, 5], 30), ([20, 0, 0, 0] if is_busy else [5, 5, 5, 5], 45)):
            assert _experts._capacity(torch.tensor(counts, dtype=torch.int32).to("tpu"), 20, mesh) == wanted


def cuts(context):
    weights = [distribute_tensor(torch.ones(rows, 2), context.get_mesh("tp"), [Shard(0)]) for rows in (4, 5)]
    assert [_lockstep._is_cut_evenly(weight) for weight in weights] == [True, False]


def main():
    dist.init_process_group()
    parallelism = ParallelismConfig(tensor_parallel_degree=2, expert_parallel_degree=2)
    config = tpu_dist.titan.adapt(gpt_oss_debugmodel(seq_len=64, parallelism=parallelism))
    context = ParallelismContext.from_config(config.parallelism, DistributedTopology(4), dump_folder=".")
    context.build_mesh()
    for check in (axes, room, cuts):
        check(context)
    windows([gpt_oss_debugmodel, gpt_oss_debugmodel_flex][dist.get_rank() % 2])
    os.write(1, b"all parts hold\n")
    dist.destroy_process_group()


main()
