"""`tpu_dist.should_stop`, under no launcher. `launcher/test_week.py` has it under tpurun."""

import faulthandler
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from forked import Job


def until_stopped(step=lambda _: time.sleep(0.001)):
    for count in itertools.count(1):
        if tpu_dist.should_stop():
            assert tpu_dist.should_stop()
            return count
        step(count)


def drifting(seed):
    chance = random.Random(seed)
    paces = [chance.choice([0, 0.001, 0.004]) for _ in range(6)]

    def main(job, rank):
        assert not tpu_dist.should_stop()
        job.post(f"ready-{rank}")
        # With no collective between the calls, the ranks are soon far apart.
        return until_stopped(lambda count: time.sleep(paces[rank] if count < 200 else 0))

    with Job(main, [0, 0, 1, 1, 2, 2]) as job:
        for rank in range(6):
            job.fetch(f"ready-{rank}")
        for rank in chance.sample(range(6), chance.choice([1, 1, 2, 6])):
            os.kill(job.pids[rank], chance.choice([signal.SIGTERM, signal.SIGUSR1]))
        return job.results()


@pytest.mark.parametrize("seed", range(4))
def test_a_signal_to_any_rank_stops_all_at_the_same_call(forkers, seed):
    assert len(set(forkers["cpu"].run(drifting, seed))) == 1


def training(device):
    def main(job, rank):
        seen, x = [], torch.tensor([rank + 1.0]).to(device)
        signal.signal(signal.SIGTERM, lambda *_: seen.append("own"))

        def step(count):
            dist.all_reduce(x.clone())
            x.item()
            if (rank, count) == (3, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            dist.barrier()

        calls = until_stopped(step)
        dist.all_reduce(x)
        return calls, seen, x.item()

    with Job(main, [0, 0, 1, 1]) as job:
        return job.results()


def test_it_turns_true_within_two_steps_and_the_programs_handler_and_the_group_still_work(forkers, device):
    results = forkers[device].run(training, device)
    assert results[0][0] in (6, 7)
    assert results == [[results[0][0], ["own"] * (rank == 3), 10] for rank in range(4)]


def only_rank_0_reads():
    def main(job, rank):
        def step(count):
            dist.all_reduce(x := torch.ones(2).to("tpu"))
            if rank == 0:
                x.tolist()
                time.sleep(0.4)
            if (rank, count) == (0, 6):
                os.kill(os.getpid(), signal.SIGTERM)

        return until_stopped(step)

    with Job(main, [0, 0]) as job:
        return job.results(timeout=60)


def test_a_rank_that_reads_no_result_does_not_put_the_stop_off(forkers):
    first, second = forkers["tpu"].run(only_rank_0_reads)
    assert first == second <= 12


def with_a_frozen_rank():
    def main(job, rank):
        job.post(f"ready-{rank}", tpu_dist.should_stop())
        job.fetch("go")
        before = tpu_dist.stats()
        answers = {tpu_dist.should_stop() for _ in range(1000)}
        job.post(f"steady-{rank}", [*answers, tpu_dist.stats() == before])
        return until_stopped()

    with Job(main, [0, 0, 1]) as job:
        assert [job.fetch(f"ready-{rank}") for rank in range(3)] == [False] * 3
        os.kill(job.pids[0], signal.SIGSTOP)
        job.post("go")
        assert [job.fetch(f"steady-{rank}") for rank in (1, 2)] == [[False, True]] * 2
        os.kill(job.pids[2], signal.SIGTERM)
        time.sleep(1.5)
        assert not job.has("result-2"), "rank 0 might yet be further on"
        os.kill(job.pids[0], signal.SIGKILL)
        return job.results([1, 2])


def test_a_steady_call_needs_no_other_rank_and_a_stop_needs_only_the_living(forkers):
    assert len(set(forkers["cpu"].run(with_a_frozen_rank))) == 1


def after_a_shrink():
    def main(job, rank):
        for _ in range(3 + rank):
            tpu_dist.should_stop()
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tpu_dist.PeerLostError):
            dist.barrier()
        dist.shrink_group(tpu_dist.lost_ranks())

        def step(count):
            if (rank, count) == (2, 2):
                os.kill(os.getpid(), signal.SIGTERM)
            dist.barrier()

        return until_stopped(step)

    with Job(main, [0, 0, 0]) as job:
        return job.results([1, 2])


def test_survivors_that_were_a_call_apart_stop_together(forkers):
    assert forkers["cpu"].run(after_a_shrink) in ([3, 3], [4, 4])


def in_a_thread_and_a_child():
    def main(job, rank):
        if rank == 1:
            job.post("ready")
            signal.pause()
        asker = threading.Thread(target=tpu_dist.should_stop)
        asker.start()
        asker.join()
        child = multiprocessing.Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join()
        # A request for stacks is no notice.
        faulthandler.register(signal.SIGUSR1)
        tpu_dist.should_stop()
        os.kill(os.getpid(), signal.SIGUSR1)
        quiet = tpu_dist.should_stop()
        # A library that sets a handler for a while must not switch the notice off.
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
        os.kill(os.getpid(), signal.SIGTERM)
        return child.exitcode, quiet, tpu_dist.should_stop()

    with Job(main, [0, 0]) as job:
        job.fetch("ready")
        results = job.results([0])
        os.kill(job.pids[1], signal.SIGTERM)
        return results, job.wait("result-1", 1)


def test_only_a_process_that_has_called_it_outlives_the_signal(forkers):
    assert forkers["cpu"].run(in_a_thread_and_a_child) == ([[-signal.SIGTERM, False, True]], signal.SIGTERM)


def with_no_group():
    def main(job, rank):
        dist.destroy_process_group()
        with pytest.raises(ValueError, match="Call it after init_process_group"):
            tpu_dist.should_stop()
        del os.environ["WORLD_SIZE"]
        quiet = tpu_dist.should_stop()
        os.kill(os.getpid(), signal.SIGUSR1)
        return quiet, tpu_dist.should_stop()

    with Job(main, [0, 0]) as job:
        return job.results()


def test_ranks_with_no_group_are_refused_and_a_process_by_itself_is_not(forkers):
    assert forkers["cpu"].run(with_no_group) == [[False, True]] * 2
