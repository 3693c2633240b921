"""One rank of the benchmarks that are not a single collective. `benches/run.py` starts it.

Each benchmark appends a line of JSON, with each contender's median seconds, to the file that is named last.
"""

import functools
import itertools
import json
import os
import sys
import time
import timeit
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import tpu_dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from tpu_dist import _backend, _bench, _native, _world

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import tensor_parallel
from gpt import GPT, Text, loss_of

OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")


def record(name: str, figures: dict[str, float]) -> None:
    if os.environ["RANK"] == "0":
        with open(sys.argv[-1], "a") as file:
            print(json.dumps({"name": name, "figures": figures}), file=file)


def gpt_step(wrapper: str, group: Any, device: str) -> Callable[[], None]:
    torch.manual_seed(0)
    text = Text(None, 32)
    model: Any = GPT(len(text.letters), 32).to(device)
    if wrapper == "DDP":
        model = DistributedDataParallel(model, process_group=group)
    elif isinstance(group, DeviceMesh):
        for block in model.blocks:
            parallelize_module(block, group["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for module in (*model.blocks, model):
            fully_shard(module, mesh=group["shard"])
    else:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    part = group.get_local_rank("shard") if isinstance(group, DeviceMesh) else dist.get_rank()
    inputs, targets = (tensor.to(device) for tensor in text.batch(part, 8))

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model(inputs), targets).backward()
        optimizer.step()

    return step


def training(device: str, peer: str, backend: str) -> None:
    dist.init_process_group("tpu_dist")
    groups = {"tpu_dist": dist.group.WORLD, peer: dist.new_group(backend=backend)}
    for wrapper in ("DDP", "FSDP2"):
        steps = {name: gpt_step(wrapper, group, device) for name, group in groups.items()}
        record(f"{wrapper} step, {device}", _bench.compare(steps, 6, device))
    dist.destroy_process_group()


def call_of(op: str, size: int, group: Any, asynchronous: bool = False) -> Callable[[], Any]:
    whole, part = (torch.zeros(size // 4 // parts).to("tpu") for parts in (1, dist.get_world_size(group)))
    calls: dict[str, tuple[Callable[..., Any], tuple[torch.Tensor, ...], dict[str, int]]] = {
        "all_reduce": (dist.all_reduce, (whole,), {}),
        "all_gather": (dist.all_gather_single, (whole, part), {}),
        "reduce_scatter": (dist.reduce_scatter_single, (part, whole), {}),
        "broadcast": (dist.broadcast, (whole,), {"group_src": 0}),
    }
    function, tensors, more = calls[op]
    call = functools.partial(function, *tensors, group=group, async_op=asynchronous, **more)
    return (lambda: call().wait()) if asynchronous else call


def asynchronous_calls() -> None:
    dist.init_process_group("tpu_dist")
    groups = {"tpu_dist": None, "torch-tpu": dist.new_group(backend="tpu")}
    for op, (label, size) in itertools.product(OPS, [("4 KiB", 4 << 10), ("256 KiB", 256 << 10)]):
        steps = {name: call_of(op, size, group, asynchronous=True) for name, group in groups.items()}
        record(f"asynchronous {op}, {label}", _bench.compare(steps, 1, "tpu"))
    dist.destroy_process_group()


def two_axes() -> None:
    """On four ranks, as a 2 x 2 mesh."""
    dist.init_process_group("tpu_dist")
    names = ("shard", "tensor")
    ours, promised = (
        tpu_dist.init_device_mesh("tpu", (2, 2), mesh_dim_names=names, lockstep=lockstep)
        for lockstep in (False, True)
    )
    # The core's first group must span the world.
    dist.new_group(backend="tpu")
    backends: Any = (("tpu", None),) * 2
    cores = DeviceMesh("tpu", [[0, 1], [2, 3]], mesh_dim_names=names, backend_override=backends)
    for label, mesh in (("no promise", ours), ("lockstep", promised)):
        meshes = {"tpu_dist": mesh, "torch-tpu": cores}
        for op in OPS:
            calls = {name: call_of(op, 4 << 10, each.get_group("tensor")) for name, each in meshes.items()}
            record(f"subgroup {op}, 4 KiB, {label}", _bench.compare(calls, 2, "tpu"))
        steps = {name: gpt_step("FSDP2 with TP", each, "tpu") for name, each in meshes.items()}
        record(f"FSDP2 with TP step, {label}", _bench.compare(steps, 6, "tpu"))
    dist.destroy_process_group()


def fusion() -> None:
    seconds: dict[str, float] = {}
    for name, mode in (("skinny", "off"), ("tpu_dist", "compile")):
        os.environ["TPU_DIST_HANDSHAKE"] = mode
        torch.compiler.reset()
        dist.init_process_group("tpu_dist")
        seconds |= _bench.compare({name: tensor_parallel.make_step(8)}, 4, "tpu")
        dist.destroy_process_group()
    record("tensor-parallel step, fused", seconds)


def handshake() -> None:
    from tpu_dist._core import seams

    os.environ["TPU_DIST_HANDSHAKE"] = "dispatch"
    dist.init_process_group("tpu_dist")
    world, backend, graph = _world.current, _backend.backend_of("0"), _native.Graph(["a graph"], 1)
    assert world is not None and backend is not None
    counts = {seams.split_compiler.ProcessGroupId(list(range(dist.get_world_size()))): 1}
    rounds = {
        "tpu_dist": lambda: world.device.run_graph(graph, [backend.native], "none", len),
        "torch-tpu": lambda: seams.split_compiler._submit_handshake("a graph", counts),
    }
    assert all(agreed() for agreed in rounds.values())
    record("handshake round", _bench.compare(rounds, 2, "cpu"))
    dist.destroy_process_group()


def messages() -> None:
    """A tensor goes to the other rank and back."""
    from tpu_dist._core import seams

    dist.init_process_group()
    groups, rank, tags = (
        {"tpu_dist": None, "torch-tpu": dist.new_group(backend="tpu")},
        dist.get_rank(),
        itertools.count(),
    )

    def round_trip(x: torch.Tensor, group: Any) -> None:
        for turn in range(2):
            # The core would take an earlier receive's descriptor for that of a tag which is used again.
            (dist.send if turn == rank else dist.recv)(x, 1 - rank, group, next(tags))
        # The core's receive returns before its data has come, and no synchronize waits for that.
        seams.sync.synchronize(x, wait=True)

    for label, size in (("4 KiB", 4 << 10), ("256 KiB", 256 << 10), ("4 MiB", 4 << 20), ("64 MiB", 64 << 20)):
        steps: dict[str, Callable[[], Any]] = {
            name: functools.partial(round_trip, torch.ones(size // 4).to("tpu"), group)
            for name, group in groups.items()
        }
        record(f"send and recv, {label}", _bench.compare(steps, 3, "tpu"))
    dist.destroy_process_group()


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def memory() -> None:
    """How far a first all_reduce on a new group raises the peak, above the tensor itself."""
    dist.init_process_group("tpu_dist")
    dist.all_reduce(torch.ones(1 << 20))
    extra = {}
    for mebibytes in (64, 640):
        tensor = torch.ones(mebibytes << 18)
        group: Any = dist.new_group()
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
        dist.all_reduce(tensor, group=group)
        extra[f"{mebibytes} MiB"] = float(_status("VmHWM") - before)
    record("memory", extra)
    dist.destroy_process_group()


def ring_memory() -> None:
    """The most that a ring's buffers hold at once, as a multiple of the larger of its input and output.

    It counts buffers, since the process's size also holds the copies that stand in for a TPU's links.
    """
    from tpu_dist._core import executor, transfers

    dist.init_process_group()
    group: Any = dist.new_group([0, 1, 2])
    live, peaks = weakref.WeakKeyDictionary[Any, int](), [0]

    def counting(owner: Any, name: str) -> Any:
        make = getattr(owner, name)

        def counted(*args: Any) -> Any:
            made = make(*args)
            live[made[0].untyped_storage()] = made[0].nbytes
            peaks.append(sum(live.values()))
            return made

        return mock.patch.object(owner, name, counted)

    extra, whole, part = {}, torch.ones(3 << 20).to("tpu"), torch.ones(1 << 20).to("tpu")
    calls: dict[str, Callable[[], Any]] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: dist.all_gather_single(whole, part, group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(part, whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 1, group),
        "all_to_all": lambda: dist.all_to_all_single(whole, whole, group=group),
    }
    with counting(executor.Program, "launch"), counting(transfers.Transfers, "receive"):
        for name, call in calls.items():
            live.clear()
            del peaks[1:]
            dist.barrier()
            if dist.get_rank() < 3:
                call()
            extra[name] = _bench._worst(max(peaks) / whole.nbytes)
    record("ring memory", extra)
    dist.destroy_process_group()


def waiting() -> None:
    """The share of a core that rank 0 uses, over all its threads, while rank 1 is three seconds late."""
    dist.init_process_group("tpu_dist")
    dist.barrier()
    cpu, start = time.process_time(), time.monotonic()
    time.sleep(3 * dist.get_rank())
    dist.barrier()
    record("waiting", {"share": (time.process_time() - cpu) / (time.monotonic() - start)})
    dist.destroy_process_group()


def source_line() -> None:
    """The cost of finding the caller's line, under as many frames as a real call has."""

    def nested(innermost: Callable[[], Any]) -> Callable[[], Any]:
        for _ in range(4):
            innermost = eval(compile("lambda: inner()", torch.__file__, "eval"), {"inner": innermost})
        return innermost

    found, idle = (
        min(timeit.repeat(nested(last), number=20_000)) / 20_000 for last in (_native.call_site, tuple)
    )
    record("source line", {"seconds": found - idle})


if __name__ == "__main__":
    if sys.argv[1] == "cpu":
        training("cpu", "gloo", "gloo")
        memory()
        waiting()
        source_line()
    elif sys.argv[1] == "mesh":
        two_axes()
        ring_memory()
    else:
        asynchronous_calls()
        training("tpu", "torch-tpu", "tpu")
        fusion()
        messages()
        handshake()
