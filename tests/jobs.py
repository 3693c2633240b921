"""Whole jobs that a pool would not survive. `jobs.py NAME` runs one rank of one."""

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


def frozen_on_another_host():
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()


def one_sum():
    import tpu_dist

    x = torch.tensor([dist.get_rank() + 1.0]).to("tpu" if "TPU_DIST_VIRTUAL" in os.environ else "cpu")
    dist.all_reduce(x)
    print(f"sum={x.item():.0f} backend={dist.get_backend()} device_calls={tpu_dist.stats()['device_calls']}")


def cached():
    x = torch.arange(3.0).to("tpu") + dist.get_rank()
    dist.all_reduce(x)
    print(f"result={(x * x).cpu().tolist()}")


core_first = one_sum

if __name__ == "__main__":
    dist.init_process_group(os.environ.get("BACKEND"))
    globals()[sys.argv[1]]()
