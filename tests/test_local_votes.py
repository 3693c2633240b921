"""Ranks of one host vote in shared memory: a steady loop stays there, and may leave at any call."""

import os
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pool import fresh_world, run_job
from test_collectives import counted
from test_groups import own_group
from test_routes import checked_sum, data, pairs

COLUMNS = [[0, 2], [1, 3]]
STEPS = 40


def steady_loop():
    with pairs() as (rank, row):
        column, inputs = own_group(COLUMNS), [data(rank, step).to("tpu") for step in range(STEPS + 1)]

        def step(x):
            dist.all_reduce(x, group=row)
            dist.all_reduce(x, dist.ReduceOp.MAX, group=column)
            # After the first step this one is posted.
            dist.broadcast(x, 3)
            dist.all_reduce(x, group=column)

        step(inputs[0])
        votes, local, on_host = counted("votes_won"), counted("local_verdicts"), counted("host_calls")
        for x in inputs[1:]:
            step(x)
        for seed, x in enumerate(inputs):
            rows = [data(first, seed) + data(first + 1, seed) for first in (0, 2)]
            assert torch.equal(x.cpu(), 2 * torch.maximum(*rows))
        assert (votes(), on_host()) == (3 * STEPS, 0)
        return local()


def test_a_steady_loop_does_not_ask_rank_0(ranks):
    (local,) = set(ranks.run(steady_loop))
    # A rank that the machine keeps waiting for 25 ms sends that vote to rank 0.
    assert 2.5 * STEPS <= local <= 3 * STEPS


def late_after_being_given_up():
    with fresh_world(TPU_DIST_VOTE_GRACE="2") as rank, warnings.catch_warnings(action="ignore"):
        row, x = own_group([[0, 1], [2, 3]]), torch.zeros(4).to("tpu")
        for _ in range(3):
            dist.all_reduce(x)
            dist.all_reduce(x, group=row)
        x.cpu()
        # The first pair calls alone, and gives the second up after its grace.
        dist.all_reduce(x, group=row) if rank < 2 else time.sleep(2.6)
        dist.all_reduce(torch.zeros(1))
        # A local vote covers this post, so rank 0 is never sent it.
        dist.all_reduce(x)
        for _ in range(20):
            dist.all_reduce(x, group=row)
        lost = counted("votes_lost")
        time.sleep(0.2 * (rank >= 2))
        checked_sum(rank, row, 0)
        return lost()


def test_a_local_verdict_shows_that_ranks_which_were_given_up_are_back(ranks):
    assert ranks.run(late_after_being_given_up) == [0] * 4


def test_a_job_of_several_hosts_asks_rank_0(two_slices):
    assert two_slices.run(steady_loop) == [0] * 4


def broken_pattern(first):
    """One rank of the other pair comes to its call only after pair `first` has read its result."""
    with pairs() as (rank, group):
        sender, receiver, hosted = 2 * first + 1, 2 * (1 - first), []
        for step in range(30):
            if step == 20:
                local = counted("local_verdicts")
            on_host, token = counted("votes_lost"), torch.zeros(1)
            if step == 10 and rank == receiver:
                dist.recv(token, sender)
            checked_sum(rank, group, step)
            if step == 10 and rank == sender:
                dist.send(token, receiver)
            if step == 10:
                dist.barrier()
            hosted += [step] * on_host()
        assert local() > 0
        return hosted


@pytest.mark.parametrize("first", [0, 1])
def test_a_loop_may_break_out_of_its_pattern(ranks, first):
    assert ranks.run(broken_pattern, first) == [[10]] * 4


def members_differ():
    with pairs() as (rank, group):
        for step in range(5):
            checked_sum(rank, group, step)
        # The root is no part of the module, so only the members' checksum shows this.
        x = data(rank).to("tpu")
        dist.broadcast(x, rank // 2 * 2, group)
        local = counted("local_verdicts")
        if rank < 2:
            with pytest.raises(RuntimeError, match="does not match"):
                dist.broadcast(x, rank, group)
        else:
            dist.broadcast(x, 3, group)
        return local()


def test_members_that_differ_get_no_local_verdict(ranks):
    assert ranks.run(members_differ) == [0] * 4


def mapped():
    return Path("/proc/self/maps").read_text().count("tpu-dist words")


def memory_of_a_world():
    with fresh_world():
        during = mapped()
    return during, mapped()


def test_the_memory_goes_with_its_world(ranks):
    assert ranks.run(memory_of_a_world) == [(1, 0)] * 4


def siblings_go(leaving, how):
    """One pair ends as soon as it has its last result, with no goodbye or with one. The other goes on."""
    warnings.simplefilter("ignore")
    dist.init_process_group("tpu_dist")
    rank, group = dist.get_rank(), own_group([[0, 1], [2, 3]])
    local = counted("local_verdicts")
    for step in range(20):
        if step == 10 and how == "pause" and rank == 2 * leaving:
            if os.fork() == 0:
                time.sleep(0.5)
                os.kill(os.getppid(), signal.SIGCONT)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)
        x = data(rank, step).to("tpu")
        dist.all_reduce(x)
        checked_sum(rank, group, step)
    assert local() > 0
    if rank // 2 == leaving:
        return os._exit(0) if how == "_exit" else None
    for step in range(20, 23):
        checked_sum(rank, group, step)
    print("went on\n", end="", flush=True)


@pytest.mark.parametrize(("leaving", "how"), [(0, "pause"), (1, "_exit")])
def test_a_pair_goes_on_when_its_siblings_have_gone(leaving, how):
    code, output = run_job("--virtual", "v5e:2x2", __file__, leaving, how)
    assert code == 0 and output.count("went on") == 2, output


if __name__ == "__main__":
    siblings_go(int(sys.argv[1]), sys.argv[2])
