"""Operators that torch differentiates through their parts, and that the core replaces whole.

Such a kernel has no derivative unless the core supplies one. The dispatcher lists them, so a newer core's
fail here until they have a sample.
"""

import functools

import torch
from torch._library.utils import lookup_op

from sweep.compare import DiffersError, against_the_cpu, gradients

_has = torch._C._dispatch_has_kernel_for_dispatch_key
ENTRIES = [
    name.removeprefix("aten::")
    for name in sorted(torch._C._dispatch_get_all_op_names())
    if _has(name, "CompositeImplicitAutograd")
    and _has(name, "PrivateUse1")
    # Neither an `out` argument nor a question about types has a gradient.
    and not name.endswith(("out", "_has_compatible_shallow_copy_type"))
]


def samples(name, dtype):
    def drawn(*shape):
        return torch.randn(shape, dtype=dtype).requires_grad_()

    def layers(gates):
        """Two, each in both directions."""
        shapes = [[(4 * gates, width), (4 * gates, 4), (4 * gates,), (4 * gates,)] for width in (3, 3, 8, 8)]
        return [drawn(*shape) for layer in shapes for shape in layer], True, 2, 0.0, True, True, False

    index, labels, lengths = torch.tensor([2, 0, 2, 1]), torch.tensor([[1, 2], [3, 3]]), ([6, 5], [2, 1])
    return {
        "_fused_rms_norm": [(drawn(2, 3, 4), [4], drawn(4), 1e-5)],
        "avg_pool1d": [(drawn(2, 3, 9), [3], [2], [1], True, False), (drawn(3, 8), [2])],
        "cross_entropy_loss": [(drawn(4, 3), index, None, 1, 0, 0.1), (drawn(4, 3), drawn(4, 3))],
        "ctc_loss.IntList": [(drawn(6, 2, 4), labels, *lengths)],
        "ctc_loss.Tensor": [(drawn(6, 2, 4), labels, *map(torch.tensor, lengths))],
        "embedding_backward": [(drawn(4, 5), index, 3, 1, True, False)],
        "embedding_sparse_backward": [(drawn(4, 5).detach(), index, 3, -1, False)],
        **{
            f"fft_{kind}": [(drawn(3, 8),), (drawn(5, 2), 6, 0, "ortho")]
            for kind in ("fft", "ifft", "rfft", "irfft")
        },
        "gru.input": [(drawn(5, 2, 3), drawn(4, 2, 4), *layers(3))],
        "linear": [(drawn(2, 4, 3), drawn(5, 3), drawn(5)), (drawn(3), drawn(3))],
        "lstm.input": [(drawn(5, 2, 3), [drawn(4, 2, 4), drawn(4, 2, 4)], *layers(4))],
        "nll_loss_nd": [(drawn(4, 3), index), (drawn(1, 3, 4), index[None], drawn(3).detach().abs())],
        "repeat_interleave.self_int": [(drawn(2, 3), 2, 1)],
        "repeat_interleave.self_Tensor": [(drawn(4, 3), index, 0)],
        "rms_norm": [(drawn(2, 3, 4), [4], drawn(4)), (drawn(2, 3, 4), [3, 4])],
        "silu_backward": [(drawn(4), drawn(4))],
    }.get(name)


def _run(operator, args, place):
    leaves = place.put(args)
    outputs = place.prepare(lambda args: operator(*args))(leaves)
    return {"outputs": outputs, "gradients": gradients(outputs, leaves, place)}


def _has_no_sample():
    raise DiffersError("the core replaces this operator, and the sweep has no sample for it")


def checks(name, dtype, is_compiled, count):
    if (found := samples(name, dtype)) is None:
        yield "", _has_no_sample
    for index, args in enumerate(found or ()):
        program = functools.partial(_run, lookup_op(f"aten::{name}"), args)
        yield str(index), functools.partial(against_the_cpu, program, dtype, is_compiled)
