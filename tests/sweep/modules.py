"""`module_db`: outputs, gradients and buffers, in training and in evaluation."""

import copy
import functools

import torch
from torch.testing._internal.common_modules import module_db

from sweep.compare import against_the_cpu, gradients, spread

ENTRIES = {info.name: info for info in module_db}


def run(module, given, place):
    module = copy.deepcopy(module).to(place.device, torch.float64 if place.is_wide else None)
    leaves = place.put((given.args, given.kwargs))

    def forward(args, kwargs):
        if getattr(module, "inplace", False):
            args = [each.clone() for each in args]
        return module(*args, **kwargs)

    forward = place.prepare(forward)
    outputs = forward(*leaves)
    results = {
        "outputs": outputs,
        "input gradients, then weights'": gradients(outputs, (leaves, list(module.parameters())), place),
        "buffers": dict(module.named_buffers()),
    }
    if not module.training:
        # Attention and transformer layers have other kernels for this.
        with torch.no_grad():
            results["with no graph"] = forward(*leaves)
    return results


def _build(info, sample, dtype, is_training):
    made, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to(dtype)
    if info.is_lazy:
        module(*given.args, **given.kwargs)
    # Weights of 1 and means of 0 would hide a kernel that ignores them.
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if "Norm" in info.name and not name.endswith("tracked"):
                tensor.add_(torch.rand_like(tensor))
    return module.train(is_training)


def checks(name, dtype, is_compiled, count):
    info = ENTRIES[name]
    for is_training in (True, False) if info.train_and_eval_differ or "Norm" in name else (True,):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": is_training}
        samples = [each for each in info.module_inputs_func(info, **options) if each.forward_input]
        for index, sample in spread(list(enumerate(samples)), count):
            program = functools.partial(run, _build(info, sample, dtype, is_training), sample.forward_input)
            label = f"{'training' if is_training else 'evaluation'} {index} {sample.desc}"
            yield label, functools.partial(against_the_cpu, program, dtype, is_compiled)
