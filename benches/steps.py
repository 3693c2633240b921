"""One rank of the benchmarks that are not a single collective. `benches/run.py` starts it.

Each benchmark appends a line of JSON, with each contender's median seconds, to the file that is named last.
"""

import json
import os
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from tpu_dist import _backend, _bench, _native, _world

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import tensor_parallel
from gpt import GPT, Text, loss_of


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
    else:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, targets = (tensor.to(device) for tensor in text.batch(dist.get_rank(), 8))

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
        "tpu_dist": lambda: world.device.run_graph(graph, [backend.native], len),
        "torch-tpu": lambda: seams.split_compiler._submit_handshake("a graph", counts),
    }
    assert all(agreed() for agreed in rounds.values())
    record("handshake round", _bench.compare(rounds, 2, "cpu"))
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
    else:
        training("tpu", "torch-tpu", "tpu")
        fusion()
        handshake()
