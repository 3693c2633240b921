"""One of four ranks that train the example's Llama in several layouts: `titan_job.py cpu|tpu`.

The runs share a job because importing TorchTitan takes longer than any of them.
"""

import json
import os
import runpy
import sys
import types
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import tpu_dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import collators
from torchtitan.config.parallelism import ParallelismConfig
from tpu_dist.titan import adapt, use_masked_attention
from tpu_dist.titan._adapt import select_device

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import titan_llama

DEVICE = sys.argv[1]
LAYOUTS = {
    "hsdp": {},
    "tp": {"tensor_parallel_degree": 2},
    "pp": {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2},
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


def build(config):
    # A loaded machine can hold one rank back for a long time.
    config.comm.train_timeout_seconds = 500
    if DEVICE == "tpu":
        return adapt(config).build()
    select_device("cpu", Cpu())
    collators.HAS_PIN_MEMORY = False
    use_masked_attention(config.model)
    config.model.local_compile_regions = []
    config.training.disable_cuda_graphs = True
    trainer = config.build()
    for module in trainer.engine.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM.
    return trainer


@torch.no_grad()
def set_weights(model):
    """The two devices have different random number generators."""
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        whole = torch.randn(weight.shape, generator=generator) * 0.05 + (weight.dim() == 1)
        weight.copy_(
            distribute_tensor(whole.to(DEVICE), weight.device_mesh, weight.placements, src_data_rank=None)
        )


def train(assets, layout, checkpointer=None, resuming=False):
    # The cache would hand out an earlier run's equal mesh, and FSDP insists on this run's own.
    _clear_sharding_prop_cache()
    parallelism = ParallelismConfig(data_parallel_replicate_degree=2, **LAYOUTS[layout])
    config = titan_llama.small_llama(assets, parallelism, steps=3)
    config.checkpointer = checkpointer
    trainer = build(config)
    if not resuming:
        set_weights(trainer.engine.model_parts[0])
    steps = {}
    trainer.metrics_processor.log = lambda step, loss, _max, norm, **_: steps.update({step: [loss, norm]})
    before = tpu_dist.stats()["device_calls"]
    trainer.train()
    trainer.close()
    meshes = trainer.engine.parallelism_context.get_all_one_dimensional_meshes()
    return {
        "steps": steps,
        "device": next(trainer.engine.model_parts[0].parameters()).device.type,
        "backend": dist.get_backend(),
        "device_calls": tpu_dist.stats()["device_calls"] - before,
        "groups": {name: dist.get_process_group_ranks(mesh.get_group()) for name, mesh in meshes.items()},
    }


def main():
    rank = int(os.environ["RANK"])
    assets = Path(f"assets-{rank}").absolute()
    assets.mkdir()
    titan_llama.write_text_and_tokenizer(assets)
    if DEVICE == "cpu":
        dist.init_process_group("gloo")
        results = {"hsdp": train(assets, "hsdp")}
    else:
        results = {"hsdp": train(assets, "hsdp", CheckpointManager.Config(interval=2))}
        results["resumed"] = train(assets, "hsdp", CheckpointManager.Config(load_step=2), resuming=True)
    results |= {layout: train(assets, layout) for layout in ("tp", "pp")}
    Path(f"rank-{rank}.json").write_text(json.dumps(results))
    if DEVICE == "tpu":
        before = tpu_dist.stats()["device_calls"]
        sys.modules["recipes"] = types.SimpleNamespace(
            llama=lambda: titan_llama.small_llama(assets, ParallelismConfig(), steps=1)
        )
        sys.argv[1:] = ["--module", "recipes", "--config", "llama"]
        _clear_sharding_prop_cache()
        runpy.run_module("tpu_dist.titan", run_name="__main__")
        print(f"the command line made {tpu_dist.stats()['device_calls'] - before} device calls")
        _clear_sharding_prop_cache()
        sys.argv[1:] = ["--steps", "3"]
        titan_llama.main()


main()
