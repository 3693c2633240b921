"""128 real processes as 32 hosts, with few file descriptors; and ranks on a machine that is too busy."""

import os
import resource
import signal
import time
from datetime import timedelta

import fault_programs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import tpu_dist
from forked import Job
from reference import values

RANKS, LATE = 128, 77


def shard(rank):
    return {f"shard-{rank}": values(torch.float32, (3, 5), rank)}


def rank_main(job, rank):
    step = fault_programs.ddp("cpu", None)
    for index in range(3):
        step(index)
    checkpoint.save(shard(rank), checkpoint_id=job.folder / "saved")
    dist.barrier()
    if rank == LATE:
        return None
    with pytest.raises(tpu_dist.CollectiveTimeoutError) as caught:
        dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=5))
    return caught.value.ranks, str(caught.value)


def pod():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with Job(rank_main, [rank // 4 for rank in range(RANKS)]) as job:
            results = job.results(timeout=300)
            saved = {name: torch.zeros(3, 5) for rank in range(RANKS) for name in shard(rank)}
            checkpoint.load(saved, checkpoint_id=job.folder / "saved", no_dist=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(torch.equal(saved[name], part) for rank in range(RANKS) for name, part in shard(rank).items())
    for ranks, text in results[:LATE] + results[LATE + 1 :]:
        assert ranks == [LATE] and f"rank {LATE} never arrived\n  rank {LATE}  last called" in text, text


@pytest.mark.long
def test_they_train_save_a_checkpoint_and_diagnose_a_stall(forkers):
    forkers["cpu"].run(pod)


def throttled(in_a_chain):
    """Rank 3 never comes. Rank 2 waits with the rest, and gets no processor just as rank 0 times out."""

    def main(job, rank):
        dist.barrier()
        if rank == 3:
            return None
        work = dist.irecv(torch.ones(1), rank + 1) if in_a_chain else dist.barrier(async_op=True)
        job.post(f"waits-{rank}")
        with pytest.raises(tpu_dist.CollectiveTimeoutError) as caught:
            work.wait(timedelta(seconds=5 if rank == 0 else 60))
        return caught.value.ranks, str(caught.value)

    with Job(main, [0, 0, 1, 1]) as job:
        job.fetch("waits-0")
        time.sleep(4.5)
        os.kill(job.pids[2], signal.SIGSTOP)
        time.sleep(3)
        os.kill(job.pids[2], signal.SIGCONT)
        for ranks, text in job.results([0, 1, 2]):
            assert ranks == [3] and "frozen" not in text, text


@pytest.mark.parametrize("in_a_chain", [False, True], ids=["collective", "messages"])
def test_a_rank_that_is_slow_to_answer_is_not_blamed(forkers, in_a_chain):
    forkers["cpu"].run(throttled, in_a_chain)
