"""The c10d backend. It only unpacks torch's arguments; the extension checks them and decides the rest."""

import hashlib
from datetime import timedelta
from threading import get_ident
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as C10dBackend
from torch.autograd import profiler

from tpu_dist import (
    _backlog,
    _callbacks,
    _compat,
    _environment,
    _exit_code,
    _fast_path,
    _nan_check,
    _native,
    _patches,
    _reconfigure,
    _signals,
    _threads,
    _world,
)
from tpu_dist._compat import NAME
from tpu_dist._errors import BOUNDED, ArgumentError, CollectiveTimeoutError, DistBackendError
from tpu_dist._fast_path import unlabelled
from tpu_dist._operands import Operands, Side, Sides, each
from tpu_dist._profiling import Span
from tpu_dist._regions import state
from tpu_dist._work import Launch, Postponed, Work, seconds

Request = tuple[str, str | None, float, int, float | None, tuple[list[int], list[int]] | None]
"""The collective, its reduce op, the op's factor, the root, the timeout, and the input and output splits."""
Tensors = list[torch.Tensor]
_Handle = TypeVar("_Handle", bound=Work | None)


def _only(tensors: list[Any]) -> list[Any]:
    if len(tensors) != 1:
        raise ArgumentError(f"a rank has one device, so a call takes one tensor or list, not {len(tensors)}")
    return tensors


def _is_even(sides: Sides) -> bool:
    lists = (side for side in sides[0] + sides[1] if isinstance(side, list))
    return all(part.shape == parts[0].shape for parts in lists for part in parts)


@_compat.untraced
@_fast_path.on_backend
class Backend(C10dBackend):
    def __init__(
        self,
        world: _world.World,
        name: str,
        members: list[int],
        rank: int,
        timeout: timedelta,
        origin: str | None = None,
    ) -> None:
        """`members` are ranks of the job. A shrunk group has the `origin` of the group that it began as."""
        super().__init__(rank, len(members))
        self.world, self.members = world, members
        self.origin = origin or world.shrunk_as + name
        self.native = world.native.group(name if origin else self.origin, members, timeout.total_seconds())
        self.plans: _native.Plans | None = None if world.native.checks_nan else _native.Plans(self.native)
        """With none, every call takes the general path."""
        if world.shrunk_as:
            self.native.mark_shrunk([])
        self.first_store: dist.Store | None = None
        """If it is shrunk, the store of the group that it began as."""
        self.follows_a_fault = False
        """It was shrunk from a group whose calls could not be left to finish."""
        self.backlog = _backlog.Backlog()
        self._ordered = _callbacks.Group(timeout.total_seconds())
        self._orders: list[_callbacks.Order] = [(self._ordered, False), (self._ordered, True)]
        """For `tpu` tensors and for CPU ones."""
        self.tpu_orders = self._orders[:1]
        self.label = name
        self.is_default = False
        self.serves_cpu = self.serves_tpu = False
        """Its group hands it the calls on that device, and to no wrapper."""
        self.name_in_torch, self._rank = name, rank
        self._options = C10dBackend.Options(NAME, timeout)
        self.coalesced: list[Work] | None = None
        _live[self] = world.backends[self] = world.finishers[self.finish] = None
        unlabelled.append(self)
        if world.spans_job:
            _by_name[name] = self

    def prepare(self) -> None:
        # A message about this call may name the other groups too.
        while unlabelled:
            backend = unlabelled.pop()
            if (group := _compat.group_named(backend.name_in_torch)) is not None:
                backend.label = backend.label if group.group_desc in ("", "undefined") else group.group_desc
                _fast_path.admit(backend, group)
            backend.native.set_label(backend.label)
        if get_ident() != _threads.MAIN:
            _threads.note_caller()

    def prepare_graph(self) -> None:
        """Before collectives that are no calls of `torch.distributed`."""
        self.prepare()
        if _callbacks.unfinished:
            _callbacks.wait_for(_callbacks.ahead_of(self.tpu_orders))

    def _orders_of(self, sides: Sides) -> list[_callbacks.Order]:
        """A barrier has no tensors, and follows the calls on both kinds."""
        tensor = next(each(sides[0] + sides[1]), None)
        return self._orders if tensor is None else [self._orders[tensor.is_cpu]]

    def _postpone(self, request: Request, sides: Sides) -> Work:
        orders, outputs = self._orders_of(sides), list(each(sides[1]))
        used = [
            (tensor, bool(index))
            for index, side in enumerate(sides)
            for tensor in each(side)
            if tensor.layout is torch.strided
        ]
        call = Postponed(request[0], orders, used, lambda: self.run(request, sides, wait=False))
        return Work([call], outputs, orders=orders)

    def promise(self) -> str:
        """What this thread knows of the other ranks' calls."""
        if state.depth or state.lockstep:
            return "region" if state.depth else "lockstep"
        if len(self.members) < self.world.size:
            self.world.threads_use_the_device |= _threads.is_other()
            return "unordered" if self.world.threads_use_the_device else "none"
        # The default group always keeps its place, and the others give way to it.
        return "unordered" if self.world.threads_call_the_world and not self.is_default else "none"

    def device_route(self, name: str, inputs: list[Side]) -> tuple[_native.Device, str] | None:
        """The extension asks for it. A barrier takes it only where every rank has started the device."""
        world, is_barrier = self.world, name == "barrier"
        if not world.spans_job:
            return None
        if is_barrier and not world.is_started:
            if world.executor is not None:
                world.executor.drain()
            return None
        device = world.device
        assert world.executor is not None
        world.executor.refuse_tracing(name)
        if world.executor.finds_bounded(each(inputs)) and self.native.may_launch():
            raise ArgumentError(f"{name}: {BOUNDED}")
        if (
            get_ident() != _threads.MAIN
            and not is_barrier
            and len(self.members) == world.size > 1
            and _threads.is_other()
        ):
            world.threads_use_the_device = world.threads_call_the_world = True
        return device, self.promise()

    @_signals.one_call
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
        if unlabelled or get_ident() != _threads.MAIN:
            self.prepare()
        op_name = None if op is None else _compat.OP_NAMES[op.op.value]
        factor = _compat.premul_factor(op) if op is not None and op_name == "premul_sum" else 1.0
        request = (name, op_name, factor, root, seconds(opts.timeout), splits)
        if _callbacks.unfinished:
            _callbacks.warn_if_unordered(orders := self._orders_of((inputs, outputs)))
            steps = _callbacks.ahead_of(orders)
            if steps and opts.asyncOp and not state.depth and state.tracing is None:
                return self._noted(self._postpone(request, (inputs, outputs)))
            _callbacks.wait_for(steps)
        if (state.depth or state.tracing is not None) and self.world.spans_job:
            return self._noted(self._fuse(request, (inputs, outputs), not opts.asyncOp))
        work = self.run(request, (inputs, outputs), not opts.asyncOp)
        return work if self.coalesced is None else self._noted(work)

    def _trace(self, request: Request, sides: Sides, replica_groups: list[list[int]]) -> Work:
        operands, executor = Operands(*sides), self.world.executor
        assert executor is not None
        slots, module = _native.Device.lower_fused(self.native, request, sides, replica_groups)
        if module is not None:
            operands.unpack(executor.fuse(executor.compile(*module), operands.pack(slots)))
        return Work([], list(each(sides[1])))

    def _fuse(self, request: Request, sides: Sides, wait: bool) -> Work | None:
        """Makes a collective of a graph that is being traced, or of an eager region."""
        from tpu_dist._core import deferred

        name = request[0]
        state.refuse_probe(name)
        if any(tensor.is_cpu for tensor in each(sides[0] + sides[1])):
            return self.run(request, sides, wait)
        if state.tracing is not None and self in state.tracing:
            return self._trace(request, sides, state.tracing[self])
        # Every rank must lay its tensors out alike. Of an all-to-all, a rank knows only its own parts.
        if not state.depth or (name in ("all_reduce", "all_gather", "reduce_scatter") and _is_even(sides)):
            return self.run(request, sides, wait)
        # What one rank alone does to its tensors must not be fused with what all ranks do.
        with deferred.suspended():
            work = self.run(request, sides, wait)
            if work is not None and sides[0]:
                work.wait()
            if name == "reduce" and not any(True for _ in each(sides[1])):
                Operands(*sides).rewrite_inputs()
        return work

    def run(self, request: Request, sides: Sides, wait: bool) -> Work | None:
        """Makes a collective of its own, that no graph is being traced for."""
        name, earlier = request[0], None
        if _backlog.pending:
            inputs, outputs = list(each(sides[0])), list(each(sides[1]))
            self.backlog.make_way(name, inputs, outputs, in_batch=False)
            earlier = None if any(tensor.is_cpu for tensor in inputs + outputs) else self.backlog.last_on_tpu
        if self.world.native.checks_nan and not state.depth:
            # A broadcast only writes the other members' tensors.
            read = () if name == "broadcast" and request[3] != self._rank else each(sides[0])
            _nan_check.check(self.native, self.label, self.world.rank, name, read)
        if profiler._is_profiler_enabled:
            with Span(self.label, len(self.members), name, *sides) as span:
                started = self.native.call(request, sides, wait, self, span)
        else:
            started = self.native.call(request, sides, wait, self, None)
        if started is None:
            if earlier is not None:
                earlier.finish()
            if _backlog.pending:
                self.backlog.land_all() if name == "barrier" else _backlog.land()
            return None
        return self.work_of(name, started, sides, earlier)

    def work_of(
        self, name: str, started: _native.Work, sides: Sides, earlier: _backlog.Call | None = None
    ) -> Work:
        """`earlier` is a staged call that a wait for this one covers."""
        outputs, orders = list(each(sides[1])), self._orders_of(sides)
        if name == "barrier":
            return Work([started], outputs, earlier, orders=orders, covers=self.backlog)
        if started.on_device and earlier is None:
            return Launch(started, outputs, orders)
        if started.on_device:
            return Work([started], outputs, earlier, orders=orders)
        call = self.backlog.add(name, started, list(each(sides[0])), outputs)
        return Work([started], outputs, call, orders=orders)

    def _noted(self, work: _Handle) -> _Handle:
        if self.coalesced is not None and work is not None:
            self.coalesced.append(work)
        return work

    @_signals.one_call
    def _message(self, sending: bool, tensors: Tensors, peer: int | None, tag: int) -> Work:
        self.prepare()
        if state.tracing is not None:
            state.refuse_probe("send" if sending else "recv")
            raise ArgumentError("send and recv cannot be part of a fused graph")
        if state.depth and not all(tensor.is_cpu for tensor in tensors):
            from tpu_dist._core import deferred

            with deferred.suspended():
                return self._message(sending, tensors, peer, tag)
        name, (tensor,) = "send" if sending else "recv", _only(tensors)
        inputs, outputs = ([tensor], []) if sending else ([], [tensor])
        if _callbacks.unfinished and tensor.layout is torch.strided and not _threads.is_deputy():
            steps = [step for step in list(_callbacks.unfinished) if not step.orders.isdisjoint(self._orders)]
            _callbacks.wait_for(step for step in steps if _backlog.conflicts(step.uses, tensor, not sending))
        if _backlog.pending:
            self.backlog.make_way(name, inputs, outputs, in_batch=self.coalesced is not None)
        if self.world.native.checks_nan:
            _nan_check.check(self.native, self.label, self.world.rank, name, inputs)
        device = self.world.device if self.world.is_started and not tensor.is_cpu else None
        if profiler._is_profiler_enabled:
            with Span(self.label, len(self.members), name, inputs or [[]], outputs or [[]]) as span:
                started = self.native.message(sending, tensor, peer, tag, span, device)
        else:
            started = self.native.message(sending, tensor, peer, tag, None, device)
        return self._noted(Work([started], tensors, self.backlog.add(name, started, inputs, outputs)))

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

    @_signals.one_call
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every timeout here names all the ranks that are missing, on every rank."""
        self.prepare()
        _callbacks.wait_for(_callbacks.ahead_of(self._orders[1:]))
        try:
            self.native.call(
                ("barrier", None, 1.0, 0, seconds(opts.timeout), None), ([], []), True, None, None
            )
        except CollectiveTimeoutError as error:
            # Programs look for the words that torch documents.
            if error.ranks:
                late = _native.name_ranks(error.ranks).capitalize()
                error.args = (f"{error}\n{late} failed to pass monitoredBarrier",)
            raise
        self.backlog.land_all()

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return self._message(True, tensors, to, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._message(False, tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message(False, tensors, None, tag)

    def start_coalescing(self) -> None:
        """torch itself joins the calls that can share a module. The rest only share a Work."""
        self.coalesced = []

    def end_coalescing(self) -> Work:
        works, self.coalesced = self.coalesced or [], None
        orders = (
            [order for work in works for order in work._orders] if all(work._orders for work in works) else []
        )
        return Work(works, [tensor for work in works for tensor in work._results], orders=orders)

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if not all(0 <= rank < len(self.members) for rank in ranks):
            raise ArgumentError(f"split_group: {ranks} are not all ranks of a group of {len(self.members)}")
        if self._rank not in ranks:
            return None
        members = [self.members[rank] for rank in ranks]
        return Backend(self.world, opts.group_name, members, ranks.index(self._rank), opts._timeout)

    def shrink(self, excluded: list[int], flags: int = 0, opts: Any = None) -> "Backend":
        """It waits for no other rank. Its name depends only on who is left, so survivors that heard of two
        losses at once and those that shrank twice come to the same group."""
        out = {self.members[rank] for rank in excluded}
        members = [member for member in self.members if member not in out]
        name = hashlib.sha256(repr((self.origin, members)).encode()).hexdigest()[:32]
        timeout = (self._options if opts is None else opts)._timeout
        shrunk = Backend(self.world, name, members, members.index(self.world.rank), timeout, self.origin)
        shrunk.follows_a_fault = flags == dist.distributed_c10d.SHRINK_ABORT or self.native.is_broken()
        if shrunk.follows_a_fault:
            self.native.abort()
        shrunk.native.mark_shrunk(sorted(out))
        shrunk.first_store = self.first_store
        return shrunk

    def shutdown(self) -> None:
        try:
            if not _exit_code.is_failing():
                self.finish()
        finally:
            self.close()

    def close(self) -> None:
        """Calls that are under way still run, unless they stall."""
        self.native.close()
        self._retire()

    def finish(self) -> None:
        """Waits for the calls that are under way."""
        try:
            _callbacks.wait_for(_callbacks.ahead_of(self._orders))
        except CollectiveTimeoutError as error:
            _threads.warn(f"the end of a group {error}")
        self.native.finish()
        if self.world.executor is not None and not self.native.is_broken():
            from tpu_dist._core import capacity

            capacity.finish()
        self.backlog.land_all()

    def abort(self) -> None:
        self.native.abort()
        self._retire()

    def _retire(self) -> None:
        _live.pop(self, None)
        self.world.backends.pop(self, None)
        _fast_path.forget(self)
        self.world.finishers.pop(self.finish, None)
        if _by_name.get(self.name_in_torch) is self:
            del _by_name[self.name_in_torch]
        if self in unlabelled:
            unlabelled.remove(self)
        # torch shuts groups down in the order of their names, so the default one need not be the last.
        if not self.world.finishers:
            self.world.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self._ordered.timeout = timeout.total_seconds()
        self.native.set_timeout(timeout.total_seconds())

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self.native.extend_timeout(timeout.total_seconds())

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
    def supports_shrinking(self) -> bool:
        return True

    @property
    def supports_coalescing(self) -> bool:
        return True


_live: dict[Backend, None] = {}
"""Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch 2.15 does not keep the backend alive itself."""
_by_name: dict[str, Backend] = {}


def backend_of(group: "str | dist.ProcessGroup") -> Backend | None:
    """Our backend for a group's `tpu` tensors, if it has one."""
    name = group if isinstance(group, str) else group.group_name
    return _by_name.get(name)


def named(name: str) -> Backend | None:
    """The same, in any world."""
    return next((backend for backend in _live if backend.name_in_torch == name), None)


def default() -> Backend | None:
    return next((backend for backend in _live if backend.is_default), None)


def _create(given: Any, _options: Any) -> Backend | dist.ProcessGroup:
    if _environment.is_virtual() and not _environment.has_device():
        raise DistBackendError(
            "there is no tpu device: TPU_DIST_VIRTUAL must be set before torch is imported"
        )
    _patches.apply(_patches.FIRST_GROUP)
    if _environment.has_device():
        _patches.apply(_patches.FIRST_TPU_GROUP)
    if given.enable_reconfigure:
        # Like gloo's, it waits for nobody. But a slice's devices can only start together.
        starts_slice = not dist.is_initialized() and given.group_id.isdigit()
        starts_slice = starts_slice and _world.is_tpu_job(given.group_size)
        of_job = _join(given, "job") if starts_slice else None
        return _reconfigure.Group(given.store, _reconfigure.Reconfigurable(given, Backend, of_job))
    if given.global_ranks_in_group and (parent := _reconfigure.default()) is not None:
        backend: Backend = parent.subgroup(given)
        return backend
    return _join(given, given.group_id)


def _join(given: Any, name: str) -> Backend:
    """Under another `name` than torch's, it stands behind a reconfigurable group and takes no calls."""
    members, rank, size = list(given.global_ranks_in_group), given.group_rank, given.group_size
    # A group with a store and ranks of its own lists no members either.
    is_default = not members and not dist.is_initialized() and given.group_id.isdigit()
    if members:
        is_of_job = _world.current is not None or members == list(range(dist.get_world_size()))
    else:
        is_of_job = is_default or (
            not dist.is_initialized() and _world.current is None and _world.is_job(rank, size)
        )
    world = _world.current if is_of_job else None
    if world is not None and is_default and (world.rank, world.size) != (rank, size):
        world = None
    is_first = world is None
    if world is None:
        timeout = given.timeout.total_seconds()
        world = _world.join(given.store, rank, size, timeout, None if is_of_job else given.group_id)
    if world.shrunk_as and (shrunk := default()):
        members = [shrunk.members[member] for member in members]
    backend = Backend(
        world,
        name,
        members if world.spans_job and members else list(range(size)),
        rank,
        given.timeout,
    )
    backend.is_default = is_default or (is_of_job and not members)
    if is_first:
        try:
            backend.native.set_label("default_pg" if backend.is_default else given.group_id)
            world.start_runtime(backend.native, given.store, given.timeout)
        except BaseException:
            backend.abort()
            raise
    backend.is_default &= name == given.group_id
    return backend


def register() -> None:
    devices = ["cpu", "tpu"] if _environment.has_device() else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
