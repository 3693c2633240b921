"""torch's `reconfigure`: a group that keeps its identity while its members come and go.

Each list of members is a world beside the job's, with an ordinary backend. `Reconfigurable` hands its calls
to the newest.
"""

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as C10dBackend
from torch.distributed import distributed_c10d as c10d

from tpu_dist import _compat, _environment, _native, _regroup, _signals, _threads, _world
from tpu_dist._compat import NAME
from tpu_dist._errors import ArgumentError, DistBackendError
from tpu_dist._work import Work, seconds

Backend = Any
"""That of `_backend.py`, which imports this module."""

_FORWARDED = [
    "allreduce",
    "allreduce_coalesced",
    "allreduce_sparse",
    "reduce",
    "broadcast",
    "allgather",
    "all_gather_single",
    "allgather_coalesced",
    "all_gather_single_coalesced",
    "gather",
    "gather_single",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "all_to_all_single",
    "alltoall",
    "barrier",
    "monitored_barrier",
    "send",
    "recv",
    "recv_anysource",
    "start_coalescing",
    "end_coalescing",
]
_FAILED = "has no members, since its last reconfigure failed: call reconfigure again"
_numbers = itertools.count()
_live: dict["Reconfigurable", None] = {}


def _forward(name: str) -> Callable[..., Any]:
    def method(self: "Reconfigurable", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.current(), name)(*args, **kwargs)

    _compat.never_trace(method)
    return method


@_compat.untraced
class Reconfigurable(C10dBackend):
    def __init__(self, given: Any, make: Callable[..., Backend], of_job: Backend | None) -> None:
        """`of_job` keeps this process in its own job, whoever the group's members are."""
        super().__init__(given.group_rank, given.group_size)
        self._make, self._of_job, self._name = make, of_job, given.group_id
        self._place = given.group_rank, given.group_size
        self._options = C10dBackend.Options(NAME, given.timeout)
        self._candidate: _native.Candidate | None = None
        self._uuid: int | None = None
        self.toward = _world.store_host(given.store)
        """A host on the network that the other members use."""
        self.backend: Backend | None = None
        self._absence = "has no members yet: call reconfigure first"
        self.is_default = not dist.is_initialized() and given.group_id.isdigit()
        self._is_closed = False
        _environment.supervise()
        _live[self] = None

    def current(self) -> Backend:
        if self.backend is None:
            raise DistBackendError(f"this group {self._absence}")
        return self.backend

    def _own(self) -> _native.Candidate:
        if self._is_closed:
            raise DistBackendError("this group has been destroyed")
        if self._candidate is None:
            self._candidate = _native.Candidate(self.toward)
        return self._candidate

    def get_reconfigure_handle(self) -> str:
        return self._own().handle()

    @_signals.one_call
    def reconfigure(self, opts: Any) -> Work:
        """As with gloo, it has ended when it returns. Wrong arguments leave the group as it was."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        members, timeout = self._own().membership(opts.uuid, handles), self._options._timeout
        if opts.uuid == self._uuid:
            raise ArgumentError(f"reconfigure: the uuid {opts.uuid} was already used; give a new one")
        self.leave()
        limit = seconds(opts.timeout) or timeout.total_seconds()
        native = self._own().meet(members, limit, _threads, _world.flight_folder(self._name))
        world = _world.World(native, members.rank, members.size, spans_job=False)
        self._uuid = opts.uuid
        self._adopt(self._make(world, "members", list(range(members.size)), members.rank, timeout))
        return Work()

    def _adopt(self, backend: Backend) -> None:
        backend.name_in_torch = backend.label = self._name
        backend.is_default = self.is_default
        self.backend, self._place = backend, (backend.rank(), backend.size())
        if (group := _compat.group_named(self._name)) is not None:
            _regroup.renumber(group, None if self.is_default else self._ranks_in_job())

    def _ranks_in_job(self) -> list[int]:
        """The other members may be in no job of this process's, so they get numbers beyond its ranks."""
        own, beyond = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return [own if place == self.rank() else beyond + place for place in range(self.size())]

    def leave(self, absence: str = _FAILED) -> None:
        """It aborts nothing, since slower members may still be ending a call that this one has finished."""
        backend, self.backend, self._absence = self.backend, None, absence
        if backend is not None:
            for each in list(backend.world.backends):
                each.close()

    def subgroup(self, given: Any) -> Backend:
        """torch's names count the groups that a process has made, so a newcomer's differ. A world tells
        groups of one name and the same members apart by their order."""
        parent = self.current()
        members = [parent.members[rank] for rank in given.global_ranks_in_group or range(self.size())]
        backend = self._make(parent.world, "subgroup", members, given.group_rank, given.timeout)
        backend.name_in_torch = backend.label = given.group_id
        return backend

    def shrink(self, excluded: list[int], flags: int = 0, opts: Any = None) -> "Reconfigurable":
        """It stays the same group, and so can grow again."""
        old = self.current()
        self._adopt(old.shrink(excluded, flags, opts))
        for each in [each for each in old.world.backends if each is not self.backend]:
            each.abort() if self.current().follows_a_fault else each.shutdown()
        return self

    def shutdown(self) -> None:
        try:
            if self.backend is not None:
                self.backend.shutdown()
        finally:
            self.leave("has been destroyed")
            self._candidate, self._is_closed = None, True
            _live.pop(self, None)
            if self._of_job is not None:
                self._of_job.shutdown()

    def abort(self) -> None:
        """It can be reconfigured afterwards."""
        if self.backend is not None:
            self.backend.native.abort()
        self.leave("was aborted: call reconfigure again")

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        if self.backend is not None:
            self.backend.set_timeout(timeout)

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        if self.backend is not None:
            self.backend._add_ephemeral_timeout(timeout)

    def rank(self) -> int:
        return int(self._place[0])

    def size(self) -> int:
        return int(self._place[1])

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return 0 if self.backend is None else int(self.backend.native.calls())

    def _set_sequence_number_for_group(self) -> None:
        """Calls are numbered from each reconfigure."""

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_reconfigure(self) -> bool:
        return True

    @property
    def supports_splitting(self) -> bool:
        return False

    @property
    def supports_shrinking(self) -> bool:
        return True

    @property
    def supports_coalescing(self) -> bool:
        return True


for _name in _FORWARDED:
    setattr(Reconfigurable, _name, _forward(_name))


@_compat.untraced
class Group(dist.ProcessGroup):
    """torch asks a plain group's backend for the rank and the size, and Python cannot change a backend's."""

    def __init__(self, store: dist.Store, backend: Reconfigurable) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self.backend = backend
        devices = ["cpu", "tpu"] if _environment.has_device() else ["cpu"]
        _regroup.equip(self, backend, map(torch.device, devices))

    def getRank(self) -> int:
        return self.backend.rank()

    def getSize(self) -> int:
        return self.backend.size()


def default() -> Reconfigurable | None:
    """The default group's backend, if that has been reconfigured."""
    return next((each for each in _live if each.is_default and each._uuid is not None), None)


def reconfigurable_group(timeout: timedelta = c10d.default_pg_timeout) -> dist.ProcessGroup:
    """A group beside the job's own, which has no members until it is reconfigured. Only this process makes
    the call, and it waits for no other."""
    name = c10d.GroupName(f"reconfigurable-{next(_numbers)}")
    own = [dist.get_rank()] if dist.is_initialized() else []
    group, _ = c10d._new_process_group_helper(
        1,
        0,
        own,
        dist.Backend(NAME),
        dist.HashStore(),
        name,
        timeout=timeout,
        group_desc=name,
        enable_reconfigure=True,
    )
    assert isinstance(group, Group)
    _regroup.renumber(group, own or [0])
    return group
