"""Whether a program gave on the device what it gives on the CPU."""

import dataclasses
import traceback

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2**-5}
"""As a share of an element's size, plus that of its tensor's typical element."""
CPUS_ERROR_TIMES = 4
"""An ill-conditioned result may be this much further from float64's than the CPU's is."""


class DiffersError(AssertionError):
    pass


class NoGraphError(Exception):
    """torch.compile found nothing to compile, so the run does not count."""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where and how one run of a program is made."""

    device: str
    is_compiled: bool
    """Whether the device's run is. The CPU's is eager."""
    is_wide: bool = False

    def put(self, tree):
        """Copies of the tensors, as leaves."""

        def one(value):
            if isinstance(value, PackedSequence):
                return value._replace(data=one(value.data)).to(self.device)
            if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
                return self.device
            if not torch.is_tensor(value):
                return value
            is_widened = self.is_wide and value.is_floating_point()
            copy = value.detach().to(self.device, torch.float64 if is_widened else value.dtype, copy=True)
            return copy.requires_grad_(value.requires_grad)

        return tree_map(one, tree, is_leaf=lambda value: isinstance(value, PackedSequence | torch.Size))

    def prepare(self, function):
        if not self.is_compiled or self.device == "cpu":
            return function
        torch.compiler.reset()
        compiled, graphs = torch.compile(function, backend="tpu"), torch._dynamo.utils.counters["stats"]
        before = graphs["unique_graphs"]

        def run(*args):
            results = compiled(*args)
            if graphs["unique_graphs"] == before:
                raise NoGraphError
            return results

        return run


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def gradients(outputs, inputs, place):
    """Of a sum with a weight for each element of the outputs. An input that it does not reach has zeros.

    Kernels are told which gradients are wanted, so the first inputs are also asked for one at a time.
    """
    outputs = [each for each in tensors_in(outputs) if each.requires_grad]
    inputs = [each for each in tensors_in(inputs) if each.requires_grad]
    if not outputs or not inputs:
        return [torch.zeros_like(each) for each in inputs]
    # Eighths are exact in every type.
    weights = [
        ((torch.arange(each.numel()) * 7 + 3 * number) % 11 - 3.5).div(4).view(each.shape).to(each)
        for number, each in enumerate(outputs)
    ]
    options = {"allow_unused": True, "materialize_grads": True, "retain_graph": not place.is_compiled}
    together = torch.autograd.grad(outputs, inputs, weights, **options)
    alone = inputs[:3] if len(inputs) > 1 else []
    if place.is_compiled:
        # A compiled graph has one backward pass.
        return together
    return [*together, *(torch.autograd.grad(outputs, each, weights, **options)[0] for each in alone)]


def spread(samples, count):
    """At most `count` of them, from the first to the last."""
    last = len(samples) - 1
    return [
        samples[place] for place in sorted({last * i // max(count - 1, 1) for i in range(count) if samples})
    ]


def _on_the_host(results):
    return {
        keystr(path): leaf.detach().cpu().to_dense() if torch.is_tensor(leaf) else leaf
        for path, leaf in tree_flatten_with_path(results)[0]
    }


def _wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _difference(ours, cpus, exact, tolerance):
    if not torch.is_tensor(ours) or not torch.is_tensor(cpus):
        if isinstance(ours, float) and isinstance(cpus, float):
            return _difference(torch.tensor(ours), torch.tensor(cpus), None, tolerance)
        return None if type(ours) is type(cpus) and ours == cpus else f"{ours!r}, not {cpus!r}"
    if (ours.shape, ours.dtype) != (cpus.shape, cpus.dtype):
        return f"{ours.dtype}{list(ours.shape)}, not {cpus.dtype}{list(cpus.shape)}"
    has_exact = torch.is_tensor(exact) and exact.shape == cpus.shape
    is_rounded = cpus.is_floating_point() or cpus.is_complex()
    ours, cpus, exact = _wide(ours), _wide(cpus), _wide(exact if has_exact else cpus)
    known = cpus.isfinite() & exact.isfinite()
    room = 0.0
    if is_rounded and known.any():
        typical, cpus_error = cpus[known].abs().mean(), (cpus - exact)[known].abs().max()
        room = float(tolerance * typical + CPUS_ERROR_TIMES * cpus_error) + tolerance / 100
    close = {"rtol": tolerance * is_rounded, "atol": room, "equal_nan": True}
    wrong = ~(ours.isclose(cpus, **close) | ours.isclose(exact, **close))
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.numel()} wrong, such as {ours[wrong][0]:.6g}, not {cpus[wrong][0]:.6g}"


def _outline(tensor):
    """What does not depend on the numbers that were drawn. Dropout may leave nothing of a small tensor."""
    is_lost = tensor.numel() >= 64 and not tensor.any()
    return torch.full_like(tensor, is_lost or not tensor.isfinite().all())


class _Draws(TorchDispatchMode):
    """Notes whether a program draws random numbers, even if it puts the generator back."""

    has_drawn = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs or {})
        before = torch.get_rng_state()
        result = operator(*args, **kwargs or {})
        self.has_drawn |= not before.equal(torch.get_rng_state())
        return result


def against_the_cpu(program, dtype, is_compiled, trusts_the_cpu=True):
    """`program(place)` returns a tree of results. This raises `DiffersError`, or the device's own error.

    It returns false if the CPU has no answer. Unless it `trusts_the_cpu`, float64 is the judge.
    """
    try:
        with _Draws() as draws:
            cpus = _on_the_host(program(Place("cpu", is_compiled)))
    except Exception:
        return False
    try:
        exact = _on_the_host(program(Place("cpu", is_compiled, is_wide=True)))
    except Exception:
        exact = {}
    if not trusts_the_cpu:
        cpus = {name: exact[name].to(result.dtype) for name, result in cpus.items()}
    ours = _on_the_host(program(Place("tpu", is_compiled)))
    if ours.keys() != cpus.keys():
        raise DiffersError(f"the results are {list(ours)}, not {list(cpus)}")
    for name, result in ours.items():
        if draws.has_drawn and torch.is_tensor(result):
            # `distributions` judges random values.
            result, cpus[name], exact = _outline(result), _outline(cpus[name]), {}
        if difference := _difference(result, cpus[name], exact.get(name), TOLERANCE[dtype]):
            raise DiffersError(f"{name}: {difference}")
    return True


def first_line(error):
    # torch.compile wraps its backend's.
    error = getattr(error, "inner_exception", error)
    return "".join(traceback.format_exception_only(error)).strip().partition("\n")[0][:240]
