"""The default generator's state: seeding it, and using it in a compiled graph."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._prims import rng_prims

from tpu_dist import _compat, _environment
from tpu_dist._core import joining, seams

_seeds: list[Callable[[], None]] = []
"""The last seeding before the device's first use."""


def seed_at_first_use() -> None:
    """Seeding starts the runtime. In a DataLoader's worker or the parent of `mp.spawn` that would take
    a rank's chip, and in a child it would come before the rank is known."""
    module: Any = sys.modules["torch.tpu"]
    # torch's name for a device that is in use. Only then does activation checkpointing save its generator.
    module._initialized = False

    def put_off(method: Callable[[int], None]) -> Callable[[int], None]:
        seed_now = seams.as_torch_calls(method)

        @functools.wraps(method)
        def seed_later(seed: int) -> None:
            _seeds.clear()
            if module._initialized or seams.device_ops._is_initialized():
                seed_now(seed)
            else:
                _seeds.append(functools.partial(seed_now, seed))

        return seed_later

    @_compat.wrap(module, "_lazy_init")
    def lazy_init(cores: Callable[[], None]) -> None:
        """torch calls it once, before the first operation on the device."""
        _environment.require_libtpu()
        cores()
        joining.join_by_environment()
        module._initialized = True
        while _seeds:
            _seeds.pop()()

    module.manual_seed, module.manual_seed_all = put_off(module.manual_seed), put_off(module.manual_seed_all)


def _state() -> torch.Tensor:
    """The seed and the offset, on the device. In a graph that is being compiled, they are values of that."""
    return seams.mlir.get_device_state_tensor(_generator())  # type: ignore[no-any-return]


def _set_state(state: torch.Tensor) -> None:
    seams.mlir.set_device_state_tensor(_generator(), state)


def _generator() -> Any:
    return seams.device_ops.get_default_generator(0)


def _on_tpu(operator: Any) -> Callable[[Callable[..., Any]], None]:
    """Gives one of torch's higher-order operators for random numbers a kernel for the device."""

    def install(ours: Callable[..., Any]) -> None:
        torchs = operator.py_kernels[torch.DispatchKey.BackendSelect]

        def kernel(*args: Any, **kwargs: Any) -> Any:
            return (ours if rng_prims.get_device(args, kwargs) == "tpu" else torchs)(*args, **kwargs)

        operator.py_kernels[torch.DispatchKey.BackendSelect] = kernel
        operator._dispatch_cache.clear()

    return install


def replay_in_compiled_checkpoints() -> None:
    """torch would give each recomputed operator a generator of its own, and the core swaps the default one
    in for those. So the forward graph saves the state that the operator saw, for the backward one."""
    from torch._functorch import config, partitioners
    from torch._higher_order_ops.utils import registered_hop_fake_fns

    @_compat.wrap(seams.compile_backend.TpuBackend, "__call__")
    def compile_graph(cores: Any, *args: Any, **kwargs: Any) -> Any:
        with config.patch(graphsafe_rng_functionalization=False):
            return cores(*args, **kwargs)

    @_compat.wrap(partitioners, "get_device_rng_state")
    def sample_state(torchs: Any, device: torch.device) -> Any:
        return _like_a_state() if device.type == "tpu" else torchs(device)

    _compat.wrap(partitioners, "functionalize_rng_ops")(_with_states_first)

    @_on_tpu(rng_prims.run_and_save_rng_state)
    def run_and_save(operator: Any, *args: Any, **kwargs: Any) -> Any:
        return _state().clone(), operator(*args, **kwargs)

    torchs_fake = registered_hop_fake_fns[rng_prims.run_and_save_rng_state]

    def run_and_save_fake(operator: Any, *args: Any, **kwargs: Any) -> Any:
        if rng_prims.get_device(args, kwargs) != "tpu":
            return torchs_fake(operator, *args, **kwargs)
        return _like_a_state(), operator(*args, **kwargs)

    registered_hop_fake_fns[rng_prims.run_and_save_rng_state] = run_and_save_fake

    @_on_tpu(rng_prims.run_with_rng_state)
    def run_again(saved: torch.Tensor, operator: Any, *args: Any, **kwargs: Any) -> Any:
        current = _state()
        _set_state(saved.clone())
        try:
            return operator(*args, **kwargs)
        finally:
            _set_state(current)


def _with_states_first(torchs: Any, joint: Any, forward: Any, backward: Any, sizes: int) -> Any:
    """torch saves the states after a DTensor's mesh, and then expects all tensors before it."""
    inputs = backward.graph.find_nodes(op="placeholder", sort=True)
    saved = list(itertools.takewhile(lambda node: "tangent" not in node.name, inputs))
    outputs = forward.graph.output_node().args[0]
    forward, backward = torchs(joint, forward, backward, sizes)
    results = forward.graph.output_node()
    # A size comes last out of the forward graph, and first into the backward one.
    first, end = len(outputs) - len(saved), len(outputs) - sizes
    count = len(results.args[0]) - len(outputs)
    if count and first < end:
        now = results.args[0]
        results.args = ((*now[:first], *now[end : end + count], *now[first:end], *now[end + count :]),)
        for state in backward.graph.find_nodes(op="placeholder", sort=True)[len(saved) :][:count]:
            saved[sizes].prepend(state)
        forward.recompile()
        backward.recompile()
    return forward, backward


def _like_a_state() -> torch.Tensor:
    return torch.empty(2, dtype=torch.uint64, device="tpu")


def _advanced(state: torch.Tensor, offset: int) -> torch.Tensor:
    step = torch.arange(2, device=state.device) * offset
    return (state.view(torch.int64) + step).view(torch.uint64)


def draw_shards_on_the_device() -> None:
    """DTensor moves the generator to each shard's offset by way of the host, which a graph cannot do."""
    operator: Any = rng_prims.run_dtensor_rng_op
    # Or a checkpoint would draw again from a later state, and two equal calls would be merged.
    operator.tags = (torch.Tag.nondeterministic_seeded,)

    @_on_tpu(operator)
    def draw(start: int, end: int, draws: Any, *args: Any, **kwargs: Any) -> Any:
        before = _state()
        _set_state(_advanced(before, start))
        try:
            return draws(*args, **kwargs)
        finally:
            _set_state(_advanced(before, end))
