"""One rank of `tpu-dist bench`. Sizes and bus bandwidth are defined as in nccl-tests."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _environment, _native
from tpu_dist.cli._operations import COALESCED

BATCHES = 11
Step = Callable[[], Any]


def _pattern(ranks: Iterable[int], start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Part of the sum of these ranks' inputs: small integers, so that it is exact in bf16 too."""
    places = torch.arange(start, start + 251) % 251
    period = torch.stack([(places * (2 * rank + 3) + rank) % 13 for rank in ranks]).sum(0)
    return period.to(dtype).repeat(count // 251 + 1)[:count]


class Problem:
    """One operation's buffers on this rank, and the right answer."""

    def __init__(self, op: str, size: int, dtype: torch.dtype, device: str) -> None:
        me, ranks = dist.get_rank(), range(dist.get_world_size())
        self.op, self.device = op, device
        part = max(size // dtype.itemsize // len(ranks), 1)
        whole = part * len(ranks)
        self.bytes = whole * dtype.itemsize * (32 if op == COALESCED else 1)
        share = (len(ranks) - 1) / len(ranks)
        self.bus_bytes = self.bytes * {"all_reduce": 2 * share, COALESCED: 2 * share, "broadcast": 1}.get(
            op, share
        )

        self.first = _pattern([me], 0, part if op == "all_gather" else whole, dtype)
        start = me * part if op in ("reduce_scatter", "all_to_all") else 0
        self.in_place = op in ("all_reduce", COALESCED, "broadcast")
        if op in ("all_gather", "all_to_all"):
            self.expected = torch.cat([_pattern([rank], start, part, dtype) for rank in ranks])
        else:
            senders = [0] if op == "broadcast" else ranks
            self.expected = _pattern(senders, start, whole if self.in_place else part, dtype)
        self.inputs = [self.first.to(device, copy=True) for _ in range(32 if op == COALESCED else 1)]
        self.output = self.inputs[-1] if self.in_place else torch.empty_like(self.expected, device=device)

    def verify(self, step: Step) -> bool:
        self.output.zero_()
        for tensor in self.inputs:
            tensor.copy_(self.first)
        step()
        return torch.equal(self.output.cpu(), self.expected)

    def through_torch(self, group: Any, coalesces: bool) -> Step:
        tensor, output = self.inputs[0], self.output

        def one_by_one() -> None:
            for each in self.inputs:
                dist.all_reduce(each, group=group)

        def coalesced() -> None:
            with dist.distributed_c10d._coalescing_manager(group):
                one_by_one()

        steps: dict[str, Step] = {
            "all_reduce": lambda: dist.all_reduce(tensor, group=group),
            "all_gather": lambda: dist.all_gather_single(output, tensor, group=group),
            "reduce_scatter": lambda: dist.reduce_scatter_single(output, tensor, group=group),
            "all_to_all": lambda: dist.all_to_all_single(output, tensor, group=group),
            "broadcast": lambda: dist.broadcast(tensor, 0, group=group),
            COALESCED: coalesced if coalesces else one_by_one,
        }
        return steps[self.op]

    def through_mpi(self) -> Step | None:
        from mpi4py import MPI

        if self.output.dtype != torch.float32:
            return None
        world, given, taken = MPI.COMM_WORLD, self.inputs[0].numpy(), self.output.numpy()
        steps: dict[str, Step] = {
            "all_reduce": lambda: world.Allreduce(MPI.IN_PLACE, given),
            "all_gather": lambda: world.Allgather(given, taken),
            "reduce_scatter": lambda: world.Reduce_scatter_block(given, taken),
            "all_to_all": lambda: world.Alltoall(given, taken),
            "broadcast": lambda: world.Bcast(given),
        }
        return steps.get(self.op)


def _worst(value: float) -> float:
    """The largest of the ranks' values."""
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return float(tensor)


def compare(steps: dict[str, Step], seconds: float, device: str) -> dict[str, float]:
    """Each step's median time. The batches take turns, so that a busy moment hits all alike."""

    def batch(step: Step, count: int) -> float:
        _worst(0)
        start = time.perf_counter()
        for _ in range(count):
            step()
        if device == "tpu":
            torch.accelerator.synchronize()
        return _worst((time.perf_counter() - start) / count)

    counts = dict.fromkeys(steps, 1)
    # The first calls compile and connect, so each estimate is better than the last.
    for _ in range(3):
        counts = {
            name: int(seconds / BATCHES / batch(step, counts[name])) + 1 for name, step in steps.items()
        }
    rounds = [{name: batch(step, counts[name]) for name, step in steps.items()} for _ in range(BATCHES)]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def _size_text(size: int) -> str:
    shift = max(shift for shift in (0, 10, 20, 30) if size % (1 << shift) == 0)
    return f"{size >> shift} {['B', 'KiB', 'MiB', 'GiB'][shift // 10]}"


def measure(problem: Problem, groups: dict[str, Any], seconds: float, mpich: bool = False) -> dict[str, Any]:
    """The problem's size, the groups that get it wrong, and the time that each takes."""
    steps = {name: problem.through_torch(group, name != "torch-tpu") for name, group in groups.items()}
    if mpich and (step := problem.through_mpi()):
        steps["mpich"] = step
    wrong = [name for name, step in steps.items() if _worst(not problem.verify(step))]
    if problem.device == "cpu":
        spare = torch.empty_like(problem.expected if problem.op == "all_gather" else problem.first)
        source = problem.output if problem.op == "all_gather" else problem.inputs[0]
        steps["copy"] = lambda: spare.copy_(source)
    return {"bytes": problem.bytes, "wrong": wrong, "seconds": compare(steps, seconds, problem.device)}


def run(args: argparse.Namespace) -> int:
    rank = _environment.required("RANK" if _environment.is_set("RANK") else "PMI_RANK")
    if args.tcp:
        _environment.set_variables({"MEGASCALE_SLICE_ID": str(rank)})
    if store := _environment.text("TPU_DIST_BENCH_STORE"):
        dist.init_process_group("tpu_dist", f"file://{store}", rank=rank, world_size=args.ranks)
    else:
        dist.init_process_group("tpu_dist")
    backends = {"gloo": "gloo", "torch-tpu": "tpu"}
    groups = {"tpu_dist": None} | {
        peer: dist.new_group(backend=backends[peer]) for peer in args.peers if peer in backends
    }
    setting = {"device": args.device, "ranks": dist.get_world_size(), "tcp": args.tcp}

    def show(text: str) -> None:
        if rank == 0:
            print(text)

    failed, hosts = False, _environment.number("GROUP_WORLD_SIZE") or 1
    for op, dtype in ((op, dtype) for op in args.ops for dtype in args.dtypes):
        link = "TCP" if args.tcp else "one host" if hosts == 1 else f"{hosts} hosts"
        show(f"\n# {op} {dtype} on {args.device}, {setting['ranks']} ranks, {link}, {_native.VECTOR_UNIT}")
        peers = "".join(f"{peer + ' us':>14}{'ratio':>8}" for peer in args.peers)
        show(f"#{'size':>9}{'time us':>12}{'bus GB/s':>10}{peers}{'copy GB/s':>11}  verified")
        for size in args.sizes:
            problem = Problem(op, size, getattr(torch, dtype), args.device)
            row = measure(problem, groups, args.seconds, "mpich" in args.peers)
            times, own = row["seconds"], row["seconds"]["tpu_dist"]
            cells = [
                f"{times[peer] * 1e6:14.1f}{times[peer] / own:7.2f}x" if peer in times else " " * 22
                for peer in args.peers
            ]
            copy = f"{problem.bytes / times['copy'] / 1e9:11.2f}" if "copy" in times else " " * 11
            verdict = f"WRONG: {', '.join(row['wrong'])}" if row["wrong"] else "yes"
            ours = f"{_size_text(problem.bytes):>10}{own * 1e6:12.1f}{problem.bus_bytes / own / 1e9:10.3f}"
            show(f"{ours}{''.join(cells)}{copy}  {verdict}")
            failed |= bool(row["wrong"])
            if args.json and rank == 0:
                with open(args.json, "a") as file:
                    print(json.dumps({**setting, "op": op, "dtype": dtype, **row}), file=file)
    dist.destroy_process_group()
    return int(failed)
