"""Single layers of TorchTitan's under `adapt`, with no trainer. Run as a script, this is one rank."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.long


def run(folder, name, slice_name):
    from . import offline

    return offline.run(folder, offline.TPURUN, "--virtual", slice_name, __file__, name)


def regions():
    """Some of TorchTitan's own have Inductor's `options`, and some ask for dynamic shapes."""
    from torch._dynamo.utils import counters
    from torchtitan.distributed.local_compile import apply_local_compile, local_compile
    from torchtitan.models.common.activation import SwiGLU

    doubled = local_compile("doubled", batch_invariant=True, dynamic=True)(lambda x: x * 2)
    apply_local_compile(["fused_binary_activation", "doubled"])
    x = torch.randn(3, 2, 8, generator=torch.Generator().manual_seed(0))
    got = doubled(SwiGLU.Config().build()(x.to("tpu")))
    torch.testing.assert_close(got.cpu(), torch.nn.functional.silu(x[:, 0]) * x[:, 1] * 2)
    print(f"graphs: {counters['stats']['unique_graphs']}")


def test_regions_that_were_written_for_inductor_are_compiled(tmp_path):
    assert "graphs: 2" in run(tmp_path, "regions", "v5e:1x1")


def experts():
    """Each rank has one expert, which multiplies by its number plus one."""
    from torchtitan.distributed.spmd_types import set_spmd_meshes
    from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

    rank, mesh = dist.get_rank(), dist.init_device_mesh("tpu", (2,), mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
    dispatcher, shapes = AllToAllTokenDispatcher.Config(num_experts=2, top_k=1).build(), set()
    x = torch.arange(16.0).view(8, 2) + 100 * rank
    for to_the_first in (3, 4, 5):
        chosen = (torch.arange(8)[:, None] >= to_the_first).long()
        inputs = [each.to("tpu") for each in (x, torch.ones(8, 1), chosen, chosen.flatten().bincount())]
        rows, _, metadata = dispatcher.dispatch(*inputs)
        assert torch.equal(dispatcher.combine(rows * (rank + 1), metadata, inputs[0]).cpu(), x * (chosen + 1))
        shapes.add(rows.shape)
    os.write(1, f"shapes: {len(shapes)}\n".encode())


def test_an_expert_gets_one_shape_however_the_tokens_are_routed(tmp_path):
    output = run(tmp_path, "experts", "v5p:1x2x1")
    assert output.count("shapes: 1") == 2, output


if __name__ == "__main__":
    import tpu_dist.titan
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    dist.init_process_group()
    tpu_dist.titan.adapt(llama3_debugmodel(seq_len=64))
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
