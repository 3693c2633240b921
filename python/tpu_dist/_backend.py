"""The c10d backend. It only unpacks torch's arguments; the extension checks them and decides the rest."""

import re
from datetime import timedelta
from threading import get_ident
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as C10dBackend
from torch.autograd import profiler

from tpu_dist import _autoload, _compat, _native, _threads, _world
from tpu_dist._backlog import Backlog
from tpu_dist._compat import NAME
from tpu_dist._errors import ArgumentError, CollectiveTimeoutError
from tpu_dist._operands import Operands, Side, each
from tpu_dist._regions import state
from tpu_dist._routes import Request, Span, run_on_tpu
from tpu_dist._work import Work, seconds

Tensors = list[torch.Tensor]
_Handle = TypeVar("_Handle", bound=Work | None)
_OP_NAMES = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _only(tensors: list[Any]) -> list[Any]:
    if len(tensors) != 1:
        raise ArgumentError(f"a rank has one device, so a call takes one tensor or list, not {len(tensors)}")
    return tensors


@_compat.untraced
class Backend(C10dBackend):
    def __init__(
        self, world: _world.World, name: str, members: list[int], rank: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, len(members))
        self.world, self.members = world, members
        self.native = world.native.group(name, members, timeout.total_seconds())
        self.backlog = Backlog()
        self.label = ""
        self.is_default = False
        self._name, self._rank = name, rank
        self._options = C10dBackend.Options(NAME, timeout)
        self._coalesced: list[Work] | None = None
        _live.append(self)

    def prepare(self) -> None:
        # A message about this call may name the other groups too.
        for backend in [] if self.label else list(_live):
            backend.label = _compat.description_of(backend._name)
            backend.native.set_label(backend.label)
        if get_ident() != _threads.MAIN:
            _threads.note_caller()

    def _call(
        self,
        name: str,
        inputs: list[Any],
        outputs: list[Any],
        opts: Any,
        op: dist.ReduceOp | None = None,
        root: int = 0,
        splits: tuple[list[int], list[int]] | None = None,
    ) -> Work | None:
        """As with NCCL, a call with `async_op=False` has no Work."""
        if not self.label or get_ident() != _threads.MAIN:
            self.prepare()
        op_name = None if op is None else _OP_NAMES[op.op.value]
        factor = _compat.premul_factor(op) if op is not None and op_name == "premul_sum" else 1.0
        request = (name, op_name, factor, root, seconds(opts.timeout), splits)
        wait = not opts.asyncOp
        if profiler._is_profiler_enabled:
            with Span(self, name, inputs, outputs) as operands:
                return self._noted(self._route(request, operands, wait))
        if wait and inputs and not self.backlog.staged and self.native.run(request, (inputs, outputs)):
            return None
        return self._noted(self._route(request, Operands(inputs, outputs), wait))

    def _route(self, request: Request, operands: Operands, wait: bool) -> Work | None:
        on_tpu = _native.are_on_tpu(operands.inputs, operands.outputs)
        self.backlog.make_way(operands, wait)
        operands.is_source = request[0] == "broadcast" and request[3] == self._rank
        # A barrier has no tensors. It follows the group's last call, if this process has used the device.
        if on_tpu and self.world.spans_job and (operands.inputs or self.world.executor):
            return run_on_tpu(self, request, operands, wait)
        sides = operands.stage()
        if wait:
            self.native.run(request, sides)
            operands.unstage()
            return None
        started = self.native.start(request, sides)
        assert started is not None, "staged tensors need no further copy"
        return self.backlog.add(started, operands)

    def _noted(self, work: _Handle) -> _Handle:
        if self._coalesced is not None and work is not None:
            self._coalesced.append(work)
        return work

    def _message(self, sending: bool, tensors: Tensors, peer: int | None, tag: int) -> Work:
        self.prepare()
        if state.tracing is not None:
            raise ArgumentError("send and recv cannot be part of a fused graph")
        sides: tuple[list[Side], list[Side]] = (_only(tensors), []) if sending else ([], _only(tensors))
        with Span(self, "send" if sending else "recv", *sides) as operands:
            _native.are_on_tpu(*sides)
            self.backlog.make_way(operands, wait=False)
            started = self.native.message(sending, next(each(operands.stage()[not sending])), peer, tag)
            return self._noted(Work([started], tensors, operands.unstage, is_message=True))

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._call("all_reduce", tensors, tensors, opts, opts.reduceOp)

    allreduce_coalesced = allreduce

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Work | None:
        return self.allreduce(tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        outputs = _only(tensors) if opts.rootRank == self._rank else [[]]
        return self._call("reduce", _only(tensors), outputs, opts, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._call("broadcast", _only(tensors), tensors, opts, None, opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        return self._call("all_gather", inputs, outputs, opts)

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        return self._call("all_gather", [tensor], [output], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        # torch gives a list for each rank; a call has a list for each input.
        if any(len(row) != len(inputs) for row in outputs):
            raise ArgumentError(f"all_gather_coalesced: each output list needs {len(inputs)} tensors")
        return self._call("all_gather", inputs, [list(column) for column in zip(*outputs, strict=True)], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._call("all_gather", inputs, outputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        return self._call("gather", inputs, outputs or [[]], opts, None, opts.rootRank)

    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        outputs: list[Side] = [output if opts.rootRank == self._rank else []]
        return self._call("gather", [tensor], outputs, opts, None, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        return self._call("scatter", inputs or [[]], outputs, opts, None, opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Any], opts: Any) -> Work | None:
        return self._call("reduce_scatter", inputs, outputs, opts, opts.reduceOp)

    reduce_scatter_single_coalesced = reduce_scatter

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        return self._call("reduce_scatter", [tensor], [output], opts, opts.reduceOp)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> Work | None:
        return self._call("all_to_all", [tensor], [output], opts, None, 0, (input_splits, output_splits))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        return self._call("all_to_all", [inputs], [outputs], opts)

    def barrier(self, opts: Any) -> Work:
        return self._call("barrier", [], [], opts) or Work()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every timeout here names all the ranks that are missing, on every rank."""
        self.prepare()
        try:
            self.native.run(("barrier", None, 1.0, 0, seconds(opts.timeout), None), ([], []))
        except CollectiveTimeoutError as error:
            # Programs look for the words that torch documents.
            late = re.search(r": (ranks? [\d,-]+) never arrived", str(error))
            if late:
                error.args = (f"{error}\n{late[1].capitalize()} failed to pass monitoredBarrier",)
            raise

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return self._message(True, tensors, to, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._message(False, tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message(False, tensors, None, tag)

    def start_coalescing(self) -> None:
        """torch itself joins the calls that can share a module. The rest only share a Work."""
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work(works, [tensor for work in works for tensor in work._results])

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if not all(0 <= rank < len(self.members) for rank in ranks):
            raise ArgumentError(f"split_group: {ranks} are not all ranks of a group of {len(self.members)}")
        if self._rank not in ranks:
            return None
        members = [self.members[rank] for rank in ranks]
        return Backend(self.world, opts.group_name, members, ranks.index(self._rank), opts._timeout)

    def shutdown(self) -> None:
        self.native.close()
        self._retire()

    def abort(self) -> None:
        self.native.abort()
        self._retire()

    def _retire(self) -> None:
        if self in _live:
            _live.remove(self)
        # torch shuts groups down in the order of their names, so the default one need not be the last.
        if not any(other.world is self.world for other in _live):
            self.world.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self.native.set_timeout(timeout.total_seconds())

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """A group connects at its first call."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank outside a new group has no part in making it."""

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self.native.calls()

    def _set_sequence_number_for_group(self) -> None:
        """Calls are numbered from the start."""

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    @property
    def supports_coalescing(self) -> bool:
        return True


_live: list[Backend] = []
"""Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch 2.15 does not keep the backend alive itself."""


def backend_of(group: "str | dist.ProcessGroup") -> Backend | None:
    """Our backend for a group's `tpu` tensors, if it has one."""
    name = group if isinstance(group, str) else group.group_name
    return next((backend for backend in _live if backend._name == name and backend.world.spans_job), None)


def default() -> Backend | None:
    return next((backend for backend in _live if backend.is_default), None)


def _create(given: Any, _options: Any) -> Backend:
    _compat.mend_torch()
    members, rank, size = list(given.global_ranks_in_group), given.group_rank, given.group_size
    world = _world.current if members else None
    if world is None:
        spans_job = not members or members == list(range(dist.get_world_size()))
        world = _world.World(given.store, rank, size, given.timeout.total_seconds(), spans_job)
    backend = Backend(
        world,
        given.group_id,
        members if world.spans_job and members else list(range(size)),
        rank,
        given.timeout,
    )
    backend.is_default = not members
    return backend


def register() -> None:
    devices = ["cpu", "tpu"] if _autoload.has_device() else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
