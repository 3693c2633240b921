"""`op_db`: outputs and gradients."""

import functools

import torch
from torch.testing._internal.common_methods_invocations import op_db

from sweep.compare import against_the_cpu, gradients, spread

UNDEFINED = ("empty", "new_empty", "resize")
"""Their values are not defined."""
NOT_IN_BF16 = (
    # Ties may go either way.
    "topk",
    # torch itself chooses a wider type for the CPU than for other devices.
    "nn.functional.linear_cross_entropy.chunked",
    # They round an intermediate result, as the porting page says.
    *("div.floor_rounding", "floor_divide", "remainder", "polygamma", "special.polygamma"),
    "nn.functional.scaled_dot_product_attention",
)
ENTRIES = {
    ".".join(filter(None, (info.name, info.variant_test_name))): info
    for info in op_db
    if not info.name.startswith(UNDEFINED)
}


def _run(info, sample, place):
    leaves = place.put((sample.input, sample.args, sample.kwargs))
    outputs = place.prepare(lambda first, args, kwargs: info.op(first, *args, **kwargs))(*leaves)
    # It takes out what is arbitrary, such as the signs of singular vectors.
    outputs = sample.output_process_fn_grad(outputs)
    if info.name.endswith(("native_batch_norm", "native_batch_norm_legit", "native_layer_norm")):
        # The rest are for the backward pass, and differ between the CPU and CUDA too.
        outputs = outputs[0]
    return {"outputs": outputs, "gradients": gradients(outputs, leaves, place)}


def checks(name, dtype, is_compiled, count):
    info = ENTRIES[name]
    if not info.supports_dtype(dtype, "cpu") or (dtype == torch.bfloat16 and name.startswith(NOT_IN_BF16)):
        return
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    for index, sample in spread(list(enumerate(samples)), count):
        program = functools.partial(_run, info, sample)
        yield (
            f"{index} {sample.summary()}"[:200],
            functools.partial(against_the_cpu, program, dtype, is_compiled),
        )
