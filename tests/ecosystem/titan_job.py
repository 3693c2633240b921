"""One of four ranks that run TorchTitan's recipes by its command line: `titan_job.py cpu|tpu [NAME...]`.

The runs share a job because importing TorchTitan takes longer than any of them. On the CPU, nothing of
tpu-dist's takes part: the group is gloo, and attention has a dense mask.
"""

import json
import os
import runpy
import sys
import types
import zlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torchtitan.distributed.utils
import tpu_dist
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import collators
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention, cp_attention
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug
from tpu_dist._regions import state
from tpu_dist.titan._adapt import select_device

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import titan_llama

DEVICE, RANK = sys.argv[1], int(os.environ["RANK"])
ASSETS = Path(f"assets-{RANK}").absolute()


def recipe(make=llama3_debugmodel, attention="varlen", dtype="float32", is_plain=False, **degrees):
    config = make(seq_len=64, parallelism=ParallelismConfig(**degrees), attn_backend=attention)
    config = titan_llama.shrink(config, ASSETS, steps=3)
    config.training.mixed_precision_param = dtype
    # A loaded machine can hold one rank back for a long time.
    config.comm.train_timeout_seconds = 500
    if is_plain or DEVICE == "cpu":
        config.activation_remat, config.model.local_compile_regions = None, []
    return config


def hsdp(**checkpoint):
    config = recipe(is_plain=True, data_parallel_replicate_degree=2)
    config.checkpointer = (
        CheckpointManager.Config(**checkpoint or {"interval": 2}) if DEVICE == "tpu" else None
    )
    return config


def context_parallel(attention, kernels, balancer):
    config = recipe(attention=attention, data_parallel_replicate_degree=2)
    config.activation_remat = FullActivationRematConfig()
    config.parallelism.context_parallel_degree = 2
    config.parallelism.context_parallel_load_balancer = balancer
    return apply_transforms(config, [ContextParallelTransform(inner_attention_map=kernels)])


def few_experts(**arguments):
    build, fewer = qwen3._build_qwen3_moe_layers, {"num_experts": 16, "top_k": 4, "moe_hidden_dim": 64}
    with mock.patch.object(qwen3, "_build_qwen3_moe_layers", lambda **sizes: build(**sizes | fewer)):
        return qwen3_moe_debug(**arguments)


RECIPES = {
    "hsdp": hsdp,
    "resumed": lambda: hsdp(load_step=2),
    "tp": lambda: recipe(attention="flex", data_parallel_replicate_degree=2, tensor_parallel_degree=2),
    "pp": lambda: recipe(pipeline_parallel_degree=2, num_pp_microbatches=2),
    "bf16": lambda: recipe(dtype="bfloat16", data_parallel_replicate_degree=2),
    "cp": lambda: context_parallel(
        "flex",
        {FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention},
        HeadTailCPLoadBalancer.Config(),
    ),
    "ulysses": lambda: context_parallel(
        "varlen", {VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention}, None
    ),
    "moe": lambda: recipe(few_experts, data_parallel_replicate_degree=2),
    "ep": lambda: recipe(few_experts, data_parallel_replicate_degree=2, expert_parallel_degree=2),
}


class Cpu:
    """TorchTitan has no CPU device of its own. This one only answers its questions about memory."""

    def __getattr__(self, name):
        answers = {
            "device_count": 1,
            "current_device": 0,
            "get_device_name": "cpu",
            "memory_stats": {},
            "get_device_properties": types.SimpleNamespace(total_memory=1),
        }
        return lambda *args: answers.get(name)


def dense_mask(_config, positions, **_limits):
    distance = torch.arange(len(positions))[:, None] - torch.arange(len(positions))
    return (distance >= 0) & (distance <= positions[:, None])


def dense_attention(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
    leaves = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    return torch.nn.functional.scaled_dot_product_attention(*leaves, attention_metadata, **options).transpose(
        0, 1
    )


def run_on_the_cpu():
    select_device("cpu", Cpu())
    collators.HAS_PIN_MEMORY = False
    for kernel in (FlexInnerAttention, VarlenInnerAttention):
        kernel.forward, kernel.Config.build_attention_metadata = dense_attention, dense_mask
    dist.init_process_group("gloo")


@torch.no_grad()
def set_weights(model):
    """The two devices have different random number generators."""
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        whole = torch.randn(weight.shape, generator=generator) * 0.05 + (weight.dim() == 1)
        weight.copy_(
            distribute_tensor(whole.to(DEVICE), weight.device_mesh, weight.placements, src_data_rank=None)
        )


def observed(trainer, name, results, train=Trainer.train):
    """Takes the place of `Trainer.train`."""
    (model,), steps, gradients = trainer.engine.model_parts, {}, {}
    promises, expert_rows, clip = set(), set(), torchtitan.distributed.utils.clip_grad_norm_
    attention_types = set()
    if name != "resumed":
        set_weights(model)
    for module in model.modules():
        if isinstance(module, FSDPModule) and DEVICE == "cpu":
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM.
        if isinstance(module, GroupedLinear):
            module.register_forward_pre_hook(lambda _, inputs: expert_rows.add(len(inputs[0])))
        if isinstance(module, (FlexInnerAttention, VarlenInnerAttention)):
            module.register_forward_hook(
                lambda _, inputs, out: attention_types.update(str(each.dtype) for each in (*inputs, out))
            )
    trainer.metrics_processor.log = lambda step, loss, _max, norm, **_: steps.update({step: [loss, norm]})

    def note_gradients(*args, **kwargs):
        promises.add(state.lockstep)
        for key, weight in model.named_parameters():
            gradients.setdefault(key, []).append(weight.grad.full_tensor().to("cpu", copy=True))
        return clip(*args, **kwargs)

    before = tpu_dist.stats()
    with mock.patch.object(torchtitan.distributed.utils, "clip_grad_norm_", note_gradients):
        train(trainer)
    torch.save(gradients, f"gradients-{name}-{RANK}.pt")
    meshes = trainer.engine.parallelism_context.get_all_one_dimensional_meshes()
    results[name] = {
        "steps": steps,
        "device": next(model.parameters()).device.type,
        "backend": dist.get_backend(),
        "stats": {key: count - before[key] for key, count in tpu_dist.stats().items()},
        "promises": sorted(promises),
        "expert_rows": sorted(expert_rows),
        "attention_types": sorted(attention_types),
        "graphs": counters["stats"]["unique_graphs"],
        "groups": {axis: dist.get_process_group_ranks(mesh.get_group()) for axis, mesh in meshes.items()},
    }


def main():
    ASSETS.mkdir()
    titan_llama.write_text_and_tokenizer(ASSETS)
    sys.modules["recipes"], results = types.SimpleNamespace(**RECIPES), {}
    if DEVICE == "cpu":
        run_on_the_cpu()
    for name in sys.argv[2:]:
        # The cache would hand out an earlier run's equal mesh, and FSDP insists on this run's own.
        _clear_sharding_prop_cache()
        sys.argv[1:] = ["--module", "recipes", "--config", name]
        with (
            mock.patch.object(Trainer, "train", lambda trainer, name=name: observed(trainer, name, results)),
            mock.patch.object(dist, "destroy_process_group"),
        ):
            runpy.run_module("tpu_dist.titan" if DEVICE == "tpu" else "torchtitan.train", run_name="__main__")
        Path(f"rank-{RANK}.json").write_text(json.dumps(results))
    if DEVICE == "tpu":
        _clear_sharding_prop_cache()
        sys.argv[1:] = ["--steps", "3"]
        titan_llama.main()


main()
