"""Promises that sibling groups make the same calls during a training step, where TorchTitan is known to."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torchtitan.components.data import GrainDataLoader
from torchtitan.components.optim.optimizer import Adam, AdamW
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from tpu_dist import _environment
from tpu_dist._compat import wrap
from tpu_dist._regions import promised

_MODELS = tuple(f"torchtitan.models.{name}.model" for name in ("llama3", "qwen3", "deepseek_v3", "gpt_oss"))
"""Text only: an encoder of images or sound has shapes that follow its data."""


def _is_cut_evenly(weight: torch.Tensor) -> bool:
    """Otherwise one FSDP group would gather more than its sibling."""
    if not isinstance(weight, DTensor):
        return True
    mesh = weight.device_mesh
    cuts = zip(mesh.mesh_dim_names or (), mesh.shape, weight.placements, strict=False)
    return not any(
        weight.size(placement.dim) % size
        for axis, size, placement in cuts
        if axis == "tp" and hasattr(placement, "dim")
    )


def _holds(engine: Any) -> bool:
    """Every rank comes to the same answer. A pipeline's stages work at different times."""
    config = engine.config
    return (
        not _environment.is_set("TPU_DIST_SUBGROUPS")
        and type(engine) is TrainingEngine
        and isinstance(config, Trainer.Config)
        and not engine.parallelism_context.pp_enabled
        and not config.debug.spmd_typechecking
        and engine.model_cls.__module__ in _MODELS
        and type(config.dataloader) is GrainDataLoader.Config
        and all(type(each) in (Adam.Config, AdamW.Config) for each in config.optim.optimizer.optimizers)
        and all(_is_cut_evenly(weight) for part in engine.model_parts for weight in part.parameters())
    )


def _promised(theirs: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(engine, "_tpu_dist_lockstep"):
        engine._tpu_dist_lockstep = _holds(engine)
    if not engine._tpu_dist_lockstep:
        return theirs(engine, *args, **kwargs)
    # The promise is this thread's.
    with promised(True), torch.autograd.set_multithreading_enabled(False):
        return theirs(engine, *args, **kwargs)


def install() -> None:
    for name in ("forward_backward", "optim_step"):
        wrap(TrainingEngine, name)(_promised)
