"""The collectives of `torch.ops.tpu`, on our groups. The core's own kernels still serve its own group."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _backend, _native
from tpu_dist._core.executor import Program
from tpu_dist._errors import ArgumentError
from tpu_dist._recent import Recent
from tpu_dist._regions import state
from tpu_dist._tensors import dense
from tpu_dist._work import Work

_functional = torch.ops._c10d_functional
_library = torch.library.Library("tpu", "IMPL")


def _ours(group_name: str) -> _backend.Backend | None:
    backend = dist.distributed_c10d._resolve_process_group(group_name)._get_backend(torch.device("tpu"))  # type: ignore[arg-type]
    return backend if isinstance(backend, _backend.Backend) else None


def _checked_dim(name: str, tensor: torch.Tensor, dim: int, size: int, backend: _backend.Backend) -> int:
    if size != len(backend.members):
        raise ArgumentError(f"{name}: group_size is {size}, but the group has {len(backend.members)} ranks")
    if not -tensor.dim() <= dim < tensor.dim():
        raise ArgumentError(f"{name}: a tensor of shape {list(tensor.shape)} has no dimension {dim}")
    return dim % tensor.dim()


def _all_gather_dim(backend: _backend.Backend, tensor: torch.Tensor, dim: int, size: int, name: str) -> Any:
    dim = _checked_dim("all_gather_dim", tensor, dim, size, backend)
    gathered = _functional.wait_tensor(_functional.all_gather_into_tensor(tensor.contiguous(), size, name))
    return gathered.view(size, *tensor.shape).movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _reduce_scatter_dim(
    backend: _backend.Backend, tensor: torch.Tensor, op: str, dim: int, size: int, name: str
) -> Any:
    dim = _checked_dim("reduce_scatter_dim", tensor, dim, size, backend)
    if tensor.size(dim) % size:
        raise ArgumentError(
            f"reduce_scatter_dim: dimension {dim} of {list(tensor.shape)} does not divide among {size} ranks"
        )
    blocks = tensor.unflatten(dim, (size, tensor.size(dim) // size)).movedim(dim, 0).flatten(0, 1)
    return _functional.wait_tensor(_functional.reduce_scatter_tensor(blocks.contiguous(), op, size, name))


def swap(tensor: torch.Tensor, taken: list[int], given: list[int], name: str) -> Any:
    return _functional.wait_tensor(_functional.all_to_all_single(tensor.contiguous(), taken, given, name))


def _swap_tables(first: torch.Tensor, second: torch.Tensor, size: int, name: str) -> Any:
    """For each of this rank's slices, the peer's entries for it."""
    even = [len(first) // size] * size
    return swap(torch.stack([first, second], 1), even, even, name).unbind(1)


def _ragged_by_splits(
    operand: torch.Tensor, output: torch.Tensor, tables: list[torch.Tensor], size: int, name: str
) -> torch.Tensor:
    """Where no module can run: reads the tables, and makes an uneven all-to-all on either route."""
    starts, sends, _, receives = (table.cpu().long() for table in tables)
    targets, arriving = (table.cpu().long() for table in _swap_tables(tables[2], tables[1], size, name))

    def rows(offsets: torch.Tensor, counts: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        runs = list(map(range, offsets.tolist(), (offsets + counts).tolist()))
        if any(
            run.start > run.stop or (run and not 0 <= run.start < run.stop <= len(tensor)) for run in runs
        ):
            raise ArgumentError(
                f"ragged_all_to_all: {counts.tolist()} rows at {offsets.tolist()} do not fit in {len(tensor)}"
            )
        return torch.tensor([*itertools.chain(*runs)], dtype=torch.int64, device=tensor.device)

    taken, given = (counts.view(size, -1).sum(1).tolist() for counts in (arriving, sends))
    received = swap(operand.index_select(0, rows(starts, sends, operand)), taken, given, name)
    if not torch.equal(arriving, receives):
        raise ArgumentError(
            f"ragged_all_to_all: recv_sizes is {receives.tolist()}, but the peers sent {arriving.tolist()}"
        )
    return output.index_copy(0, rows(targets, arriving, output), received)


_Lone = _native.Ragged | _native.Permutation
_Agreed = tuple[_native.Graph | None, dict[str, Program]]
"""What the ranks have agreed on for one signature, and its module for each list of replica groups."""
_agreed: weakref.WeakKeyDictionary[_backend.Backend, Recent[_Lone, _Agreed]] = weakref.WeakKeyDictionary()


def run_agreed(
    backend: _backend.Backend, name: str, call: _Lone, inputs: list[torch.Tensor]
) -> torch.Tensor | None:
    """A collective that is no call of `torch.distributed`, as one module. It is `None` if that cannot run."""
    state.refuse_probe(name)
    world, device, executor = backend.world, backend.world.device, backend.world.executor
    assert executor is not None
    if state.tracing is not None:
        return executor.fuse(Program(*call.lower(state.tracing[backend])), inputs)[0]

    executor.refuse_tracing(name)
    known = _agreed.get(backend) or _agreed.setdefault(backend, Recent())
    graph, programs = known.get(call, lambda: (call.graph(), {}))

    def launch(partitions: list[list[list[int]]]) -> torch.Tensor:
        groups = world.as_ranks(partitions[0]) if state.depth else partitions[0]
        if repr(groups) not in programs:
            text, outputs = call.lower(groups)
            world.native.dump_module(name, text)
            programs[repr(groups)] = Program(text, outputs)
        # The result may be the launch's witness, which the user must not write to.
        return executor.run(programs[repr(groups)], inputs)[0].clone()

    if graph is None or executor.finds_bounded(inputs):
        return None
    backend.prepare_graph()
    graph.note_site()
    return device.run_graph(graph, [backend.native], backend.promise(), launch)


def _ragged_all_to_all(
    backend: _backend.Backend, operand: torch.Tensor, output: torch.Tensor, *rest: Any
) -> Any:
    *tables, name = rest
    if operand.is_complex() and output.dtype == operand.dtype:
        reals = (torch.view_as_real(each.resolve_conj()) for each in (operand, output))
        return torch.view_as_complex(_ragged_all_to_all(backend, *reals, *rest))
    if any(table.shape != (tables[0].numel(),) or table.is_floating_point() for table in tables):
        raise ArgumentError("ragged_all_to_all: the offsets and sizes must be integer vectors of one length")
    size = len(backend.members)
    call = _native.Ragged(operand, output, len(tables[0]), size)
    tables = [table.to("tpu", torch.int32) for table in tables]
    inputs = [dense(tensor.to("tpu")) for tensor in (operand, output, *tables)]
    if (result := run_agreed(backend, "ragged_all_to_all", call, inputs)) is not None:
        return result
    return _ragged_by_splits(inputs[0], inputs[1], tables, size, name)


def _ragged_all_to_all_into(backend: _backend.Backend, *args: Any, out: torch.Tensor) -> torch.Tensor:
    result = _ragged_all_to_all(backend, *args)
    return out.resize_(result.shape).copy_(result)


class _RaggedGradient(torch.autograd.Function):
    """The operand's gradient goes back the way that its rows came. As in the core, `output` gets none."""

    @staticmethod
    def forward(ctx: Any, backend: _backend.Backend, operand: torch.Tensor, output: Any, *rest: Any) -> Any:
        ctx.save_for_backward(*rest[:4])
        ctx.shape, ctx.size, ctx.name_of_group = operand.shape, len(backend.members), rest[4]
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.tpu._ragged_all_to_all(operand, output, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return (None,) * 8
        starts, sends, targets, receives = (table.to("tpu", torch.int32) for table in ctx.saved_tensors)
        landed, origins = _swap_tables(targets, starts, ctx.size, ctx.name_of_group)
        returned = torch.ops.tpu._ragged_all_to_all(
            gradient, gradient.new_zeros(ctx.shape), landed, receives, origins, sends, ctx.name_of_group
        )
        return None, returned, *[None] * 6


def _take_over_messages(operator: Any, sending: bool) -> None:
    """A kernel written in Python cannot return a Work, so this stands before the dispatcher."""
    cores = operator._op

    def post(tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        backend = _ours(dist.distributed_c10d._get_default_group().group_name)
        if backend is None:
            return cores(tensors, *args, **kwargs)
        given = dict(zip(("dst" if sending else "src", "tag"), args, strict=False)) | kwargs
        peer, tag = given["dst" if sending else "src"], given["tag"]
        return Work([backend._message(sending, [tensor], peer, tag) for tensor in tensors], list(tensors))

    operator._op = operator.default._op = post


def _override(operator: str, ours: Callable[..., Any], key: str = "PrivateUse1") -> Callable[[], None]:
    """Finds the core's kernel, and gives a function that puts ours before it."""
    cores = torch.library.get_kernel(f"tpu::{operator}", key)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        backend = _ours(args[-1])
        return cores.call_boxed(keys, *args, **kwargs) if backend is None else ours(backend, *args, **kwargs)

    return lambda: _library.impl(operator, kernel, key, with_keyset=True, allow_override=True)


def take_over() -> None:
    for install in [
        _override("_all_gather_dim", _all_gather_dim),
        _override("_reduce_scatter_dim", _reduce_scatter_dim),
        _override("_ragged_all_to_all", _ragged_all_to_all),
        _override("_ragged_all_to_all.out", _ragged_all_to_all_into),
        _override("_ragged_all_to_all", _RaggedGradient.apply, "AutogradPrivateUse1"),
    ]:
        install()
    _take_over_messages(torch.ops.tpu._send, sending=True)
    _take_over_messages(torch.ops.tpu._recv, sending=False)
