"""`optim_db`: each step's change of the weights, and the optimizer's state."""

import functools
import inspect
from contextlib import nullcontext
from unittest import mock

import torch
from torch.testing._internal.common_optimizers import optim_db

from sweep.compare import against_the_cpu, spread

ENTRIES = {info.optim_cls.__name__: info for info in optim_db}
STEPS = 7
"""RAdam changes its formula at the sixth."""


def _run(info, options, starts, targets, place):
    weights = [each.requires_grad_() for each in place.put(starts)]
    if (
        place.is_compiled
        and place.device == "tpu"
        and "capturable" in inspect.signature(info.optim_cls).parameters
    ):
        # The core's graphs take no CPU tensor, and the count of steps would be one.
        options = options | {"capturable": True}
    optimizer = info.optim_cls(weights, **place.put(options))
    step = place.prepare(optimizer.step)

    def closure(goals):
        optimizer.zero_grad()
        loss = sum((weight - goal).square().sum() for weight, goal in zip(weights, goals, strict=True))
        loss.backward()
        for weight in weights if info.only_supports_sparse_grads else ():
            weight.grad = weight.grad.to_sparse()
        return loss

    for goals in place.put(targets):
        if info.step_requires_closure:
            step(functools.partial(closure, goals))
        else:
            closure(goals)
            step()
    state = {} if info.step_requires_closure else optimizer.state_dict()["state"]
    return {"weights": weights, "state": state}


def _run_muon(*args):
    """It computes in bf16, whatever the weights' type. The run in float64 must not."""
    with mock.patch.object(torch, "bfloat16", torch.float64) if args[-1].is_wide else nullcontext():
        return _run(*args)


def checks(name, dtype, is_compiled, count):
    info = ENTRIES[name]
    shapes = [(4, 3), (3, 5)] if name == "Muon" else [(4, 3), (5,), ()]
    # Weights near 0 show a small step.
    starts = [torch.randn(shape, dtype=dtype) / 64 for shape in shapes]
    targets = [[torch.randn(shape, dtype=dtype) for shape in shapes] for _ in range(STEPS)]
    if info.step_requires_closure:
        # It learns the curvature of one function.
        targets = targets[:1] * 2
    run, precision = (_run_muon, torch.bfloat16) if name == "Muon" else (_run, dtype)
    kinds = [{}, *({kind: True} for kind in info.supported_impls if kind != "differentiable")]
    kinds += [{"foreach": False}] * ("foreach" in info.supported_impls)
    for kind in kinds:
        for sample in spread(info.optim_inputs_func(device="cpu", dtype=dtype), count):
            program = functools.partial(run, info, sample.kwargs | kind, starts, targets)
            yield f"{sample.desc} {kind}", functools.partial(against_the_cpu, program, precision, is_compiled)
