"""Whole jobs that a pool would not survive. `jobs.py NAME` runs one rank of one."""

import atexit
import contextlib
import os
import signal
import sys
import time
from datetime import timedelta

if sys.argv[1] == "core_first":
    import torch_tpu  # noqa: F401

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional


def killed_on_device():
    x = torch.ones(2).to("tpu")
    dist.all_reduce(x)
    x.cpu()
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(x, async_op=True).wait(timedelta(seconds=60))


def refused_on_one_rank():
    import tpu_dist
    from torch_tpu._internal.dynamism import mark_dynamic

    for step in range(2):
        x = torch.full((4, 4), 10.0**step + dist.get_rank()).to("tpu")
        if step == dist.get_rank() == 0:
            mark_dynamic(x, 0, 2, 8)
        try:
            with tpu_dist.spmd_safe():
                for _ in range(int(os.environ["CALLS"])):
                    dist.all_reduce(x := x / 2)
            print("a result:", x.cpu())
        except RuntimeError:
            if step:
                raise


def killed_in_a_transfer():
    from tpu_dist._core import virtual

    x = torch.ones(100_000).to("tpu")
    if dist.get_rank() == 0:
        virtual.stall_transfers()
        dist.isend(x, 1)
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.recv(x, 0)


def never_received():
    if dist.get_rank() == 0:
        for _ in range(40):
            dist.isend(torch.ones(20_000).to("tpu"), 1)
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank(), tag=1)
    dist.destroy_process_group()


def early_buffer_goes_unused():
    from tpu_dist._core import transfers

    def send(own, tensor, descriptor):
        cores(own, tensor, descriptor)
        print(f"rank {rank} has filled a buffer", flush=True)

    rank, cores, transfers.Transfers.send = dist.get_rank(), transfers.Transfers.send, send
    for step, device in enumerate(["tpu", "cpu", "tpu", "cpu"]):
        wanted = torch.arange(20_000.0) + step
        if rank == 0:
            time.sleep(0.5)
            dist.send(wanted.to(device), 1)
        else:
            dist.recv(x := torch.empty(20_000, device="tpu"), 0)
            assert torch.equal(x.cpu(), wanted)


def could_fuse():
    def run(function):
        compiled = torch.compile(lambda x: functional.all_reduce(function(x), "sum", dist.group.WORLD) + 1)
        for _ in range(4):
            compiled(torch.ones(2).to("tpu")).cpu()

    run([torch.sin, torch.cos][dist.get_rank()])
    os.environ["TPU_DIST_HANDSHAKE"] = "off"
    run(torch.abs)
    del os.environ["TPU_DIST_HANDSHAKE"]
    print("equal graphs", file=sys.stderr, flush=True)
    run(torch.tanh)
    run(torch.exp)


def last_call_differs():
    x = torch.ones(2).to("tpu")
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()]):
        dist.all_reduce(x, op)
    return x.cpu()


def late_mismatch():
    last_call_differs()
    time.sleep(2)
    dist.all_reduce(torch.ones(2).to("tpu"))


def orphan():
    x = torch.ones(1).to("tpu")
    dist.all_reduce(x)
    x.item()
    if dist.get_rank() == 1:
        with contextlib.suppress(dist.DistBackendError):
            dist.all_reduce(x * 1000, async_op=True).wait(timedelta(seconds=1))
    else:
        time.sleep(1.5)
    dist.destroy_process_group()
    dist.init_process_group()
    one_sum()


def stuck():
    x = torch.ones(1).to("tpu")
    dist.all_reduce(x)
    x.item()
    dist.set_timeout(timedelta(seconds=2))
    time.sleep(120 * dist.get_rank())
    dist.all_reduce(x)
    x.item()


def stalls_on_the_device():
    from tpu_dist._core import virtual

    x = torch.ones(1).to("tpu")
    dist.all_reduce(x)
    x.item()
    dist.set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 1:
        virtual.stall_launch()
    dist.all_reduce(x)
    x.item()


def fails_last_before_a_barrier():
    from tpu_dist._core import virtual

    x = torch.ones(1).to("tpu")
    dist.all_reduce(x)
    x.item()
    dist.all_reduce(torch.ones(1))
    dist.barrier()
    virtual.fail_launch(after=7)
    for _ in range(8):
        dist.all_reduce(x)
    dist.all_reduce(torch.ones(1))
    dist.barrier()
    print("the barrier was passed", flush=True)


def is_never_queued():
    """The core refuses the launch on its own thread, as it does one that finds no memory."""
    from tpu_dist._core import seams

    def make_runner(executable):
        run = cores(executable)
        return lambda inputs: run(inputs * copies)

    copies, cores = 1, seams.mlir.make_compiled_runner
    seams.mlir.make_compiled_runner = make_runner
    x = torch.ones(1).to("tpu")
    dist.all_reduce(x)
    x.item()
    copies += dist.get_rank() == 1
    dist.all_reduce(x)
    time.sleep(2)
    dist.barrier()


def recompiles_alone():
    compiled = torch.compile(
        lambda x, scale: functional.all_reduce(x * scale, "sum", dist.group.WORLD) + 1, backend="tpu"
    )
    for scale in (2, 2 + dist.get_rank()):
        x = compiled(torch.ones(2).to("tpu"), scale)
    dist.barrier()
    x.cpu()


def broken_promise():
    import tpu_dist

    x = torch.ones(2).to("tpu")
    with tpu_dist.spmd_safe():
        x = x.tanh() if dist.get_rank() else x.exp()
        dist.all_reduce(x)
    x.cpu()


def another_host_falls_silent():
    pids = torch.empty(dist.get_world_size(), dtype=torch.int64)
    dist.all_gather_single(pids, torch.tensor([os.getpid()]))
    if dist.get_rank() == 1:
        time.sleep(0.5)
        for pid in pids[1:].flip(0).tolist():
            os.kill(pid, signal.Signals[os.environ["SIGNAL"]])
    dist.barrier()


def one_sum():
    import tpu_dist

    x = torch.tensor([dist.get_rank() + 1.0]).to("tpu" if "TPU_DIST_VIRTUAL" in os.environ else "cpu")
    dist.all_reduce(x)
    print(f"sum={x.item():.0f} backend={dist.get_backend()} device_calls={tpu_dist.stats()['device_calls']}")


def cached():
    x = torch.arange(3.0).to("tpu") + dist.get_rank()
    torch.accelerator.synchronize()
    before = torch.tpu._get_cache_stats().num_compilations
    dist.all_reduce(x)
    print(f"modules compiled: {torch.tpu._get_cache_stats().num_compilations - before}")
    print(f"result={(x * x).cpu().tolist()}")


def at_exit():
    """`farewell` is registered before the group is made."""


def ends_with_a_call_pending():
    x = torch.tensor([dist.get_rank() + 1.0])
    time.sleep(2 * dist.get_rank())
    dist.all_reduce(x, async_op=dist.get_rank() == 0)
    print(f"sum={x.item():.0f}" * dist.get_rank())


def farewell():
    one_sum()
    dist.destroy_process_group()


def uneven_beside_no_sizes():
    rank = dist.get_rank()
    dist.all_to_all_single(torch.empty(8).to("tpu"), torch.ones(8).to("tpu"))
    splits = [4, 3] if rank else None
    dist.all_to_all_single(torch.empty(8 - rank).to("tpu"), torch.ones(8 - rank).to("tpu"), splits, splits)
    dist.barrier()


def chain_of_departures():
    """Rank 2 leaves early. Rank 1 needs it, and rank 0 needs only rank 1."""
    rank, groups = dist.get_rank(), [dist.new_group([1, 2]), dist.new_group([0, 1])]
    dist.barrier()
    if rank < 2:
        try:
            dist.all_reduce(torch.ones(1), group=groups[1 - rank])
        except dist.DistBackendError as error:
            print(f"rank {rank} has a {type(error).__name__} for {error.ranks}: {error}")


def receives_from_a_rank_that_has_gone():
    x = torch.ones(25 << 20)
    if dist.get_rank() == 0:
        dist.isend(x, 1)
    dist.barrier()
    if dist.get_rank() == 0:
        os._exit(0)
    time.sleep(1)
    dist.irecv(x, 0)
    dist.destroy_process_group()


def stuck_for_a_while():
    from tpu_dist._core import virtual

    x = torch.ones(1).to("tpu")
    dist.all_reduce(x)
    x.item()
    dist.set_timeout(timedelta(seconds=1))
    virtual.stall_launch(0, 8)
    dist.all_reduce(x)
    print(f"read {x.item():.0f}")


core_first = one_sum

if __name__ == "__main__":
    if sys.argv[1] == "at_exit":
        atexit.register(farewell)
    dist.init_process_group(os.environ.get("BACKEND"))
    globals()[sys.argv[1]]()
