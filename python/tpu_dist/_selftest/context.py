"""What a check has to work with on one rank.

The ranks keep in step through tpurun's store, so that a fault in the process group cannot hide itself.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from tpu_dist import _environment
from tpu_dist._selftest import journal
from tpu_dist._selftest.findings import Findings


def _runtime() -> dict[str, Any]:
    from tpu_dist._core import seams

    return {"started": seams.device_ops._is_initialized(), "device_count": torch.accelerator.device_count()}


class Context:
    def __init__(self, settings: journal.Settings, earlier: list[journal.Entry], chip_wait: float) -> None:
        if not _environment.has_device():
            raise RuntimeError("torch has no tpu device, though tpurun found one")
        self.settings, self.earlier, self.chip_wait = settings, earlier, chip_wait
        self.timeout = timedelta(seconds=settings.check_seconds / 2)
        """For a group, so that its error comes before the check's own deadline."""
        self.findings = Findings()
        self.ending: Literal["kill", "leave"] | None = None
        """A check sets this to have the process killed after it, or to exit ahead of the others."""
        self._start_timeout = timedelta(seconds=settings.start_seconds)
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=self._start_timeout))
        self.store: Any = dist.PrefixStore("self-test", store)

    def start(self, findings: Findings) -> None:
        self.before_start, started = _runtime(), time.monotonic()
        self._init_process_group()
        self.after_start = _runtime()
        torch.ones(1).to("tpu").cpu()
        self.started_at = time.time()
        if self.rank == 0:
            findings.observe(seconds_to_first_tensor=round(time.monotonic() - started, 2))

    def _init_process_group(self) -> None:
        dist.init_process_group("tpu_dist", timeout=self._start_timeout)
        dist.set_timeout(self.timeout)

    @contextlib.contextmanager
    def world_with(self, **variables: str) -> Iterator[None]:
        """A default group that was made under these variables. The driver has unset them."""
        dist.destroy_process_group()
        _environment.set_variables(variables)
        self._init_process_group()
        yield
        dist.destroy_process_group()
        _environment.set_variables(dict.fromkeys(variables))
        self._init_process_group()

    def arrive(self, name: str, count: int | None = None) -> None:
        """The key `name` appears in the store once `count` ranks, by default all, have called this."""
        if self.store.add(f"{name}/arrived", 1) == (count or self.size):
            self.store.set(name, "")

    def meet(self, name: str) -> None:
        self.arrive(name)
        if self.ending != "leave":
            self.store.wait([name])

    def from_first_rank(self, name: str, value: Any) -> Any:
        if self.rank == 0:
            self.store.set(name, json.dumps(value))
        return json.loads(self.store.get(name))

    def exchange(self, name: str, own: list[journal.Entry], raised: bool) -> tuple[list[journal.Entry], bool]:
        """Other hosts' entries, on a host's first rank; and whether the check raised on any rank."""
        self.store.append(
            f"{name}/entries", "".join(entry.line() for entry in own if entry.event != "started")
        )
        self.store.add(f"{name}/raised", int(raised))
        self.meet(f"{name}/finished")
        others = []
        # LOCAL_RANK may count through several containers, each with a journal of its own.
        if self.rank % (workers := self.settings.plan["workers"]) == 0:
            local = range(self.rank, self.rank + workers)
            entries = journal.parse(self.store.get(f"{name}/entries").decode())
            others = [entry for entry in entries if entry.rank not in local]
        return others, self.store.add(f"{name}/raised", 0) > 0
