"""Launches that are slow, stall or fail on the device while every rank stays alive."""

import gc
import re
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from pool import fresh_world
from test_faults import doomed_world
from test_lost_ranks import failed_job


def known_sum(group=None):
    """A tensor whose all_reduce the ranks have agreed on, so that the next one does not wait for them."""
    x = torch.tensor([dist.get_rank() + 1.0]).to("tpu")
    dist.all_reduce(x.clone(), group=group)
    torch.accelerator.synchronize()
    return x


def stall(rank, seconds=None, after=0):
    from tpu_dist._core import virtual

    if dist.get_rank() == rank:
        virtual.stall_launch(after, seconds)


def release():
    from tpu_dist._core import virtual

    virtual.release_launch()


def await_failure():
    """Raises what the next call would, without making one."""
    for _ in range(300):
        time.sleep(0.1)
        dist.group.WORLD._get_backend(torch.device("tpu")).native.check()


def polled_while_stalled():
    with fresh_world():
        x = known_sum()
        stall(1)
        work = dist.all_reduce(x, async_op=True)
        assert work.wait(), "with no timeout it only orders the stream, as with NCCL"
        time.sleep(0.3)
        early = work.is_completed()
        dist.monitored_barrier()
        release()
        while not work.is_completed():
            time.sleep(0.01)
        return early, work.is_success(), x.item()


def test_a_queued_collective_is_not_completed(ranks):
    assert ranks.run(polled_while_stalled, timeout=60) == [(False, True, 10)] * 4


def polled_around_a_later_stall():
    with fresh_world():
        x = known_sum()
        works = [dist.all_reduce(x, async_op=True) for _ in range(8)]
        for work in works:
            work.wait(timedelta(seconds=30))
        stall(1)
        last = dist.all_reduce(x, async_op=True)
        completed = [work.is_completed() for work in [*works, last]]
        dist.monitored_barrier()
        release()
        return completed, x.item()


def test_a_completed_call_stays_completed_while_a_later_one_stalls(ranks):
    assert ranks.run(polled_around_a_later_stall, timeout=60) == [([True] * 8 + [False], 10 * 4**8)] * 4


def waits_out_a_stall(how):
    with fresh_world() as rank:
        x, other = known_sum(), dist.new_group()
        dist.barrier()
        stall(1)
        work = dist.all_reduce(x, async_op=True)
        if how == "a barrier after a call on the host":
            dist.all_reduce(torch.ones(1))
        released = threading.Event()
        timer = threading.Timer(1.5, lambda: (released.set(), release()))
        dist.monitored_barrier()
        if rank == 1:
            timer.start()
        {
            "wait": lambda: work.wait(timedelta(seconds=60)),
            "another group's barrier": lambda: dist.barrier(other),
            "an asynchronous barrier": lambda: dist.barrier(other, async_op=True).wait(),
        }.get(how, dist.barrier)()
        return (rank != 1 or released.is_set()) and work.is_completed() and x.item()


@pytest.mark.parametrize(
    "how",
    [
        "wait",
        "barrier",
        "a barrier after a call on the host",
        "another group's barrier",
        "an asynchronous barrier",
    ],
)
def test_a_wait_lasts_until_the_device_has_finished(ranks, how):
    assert ranks.run(waits_out_a_stall, how, timeout=60) == [10] * 4


def one_busy_device(asynchronous):
    with fresh_world() as rank:
        x = torch.eye(1024).to("tpu")
        (x @ x).cpu()
        dist.barrier()
        for _ in range(40 * (rank == 1)):
            x = x @ x
        event = torch.accelerator.current_stream().record_event()
        work = dist.barrier(async_op=asynchronous)
        # Rank 0 has nothing to wait for but the barrier, and then asks rank 1 through the host.
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        elif asynchronous:
            work.wait()
        if rank == 0:
            dist.send(torch.ones(1), 1)
        is_idle = event.query()
        dist.barrier()
        return is_idle


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_barrier_waits_for_the_other_ranks_devices(ranks, asynchronous):
    assert ranks.run(one_busy_device, asynchronous, timeout=100) == [True] * 4


def barrier_between_launches():
    with fresh_world(20) as rank:
        x, other = known_sum(), dist.new_group()
        for step in (0, 1):
            dist.all_reduce(x, async_op=True) if step == rank % 2 else dist.barrier(other)
        return x.item()


def test_a_barrier_does_not_wait_for_a_launch_that_others_make_after_it(ranks):
    assert ranks.run(barrier_between_launches, timeout=60) == [10] * 4


def uploads_behind_a_launch(awaits_the_uploader):
    """Rank 0 fills the virtual slice's queue behind a call that rank 1 is late for."""
    with fresh_world(60) as rank:
        x, batch = known_sum(), torch.arange(1 << 20, dtype=torch.float32) % 7
        total = batch.to("tpu")
        (total + batch.clone().to("tpu")).cpu()
        dist.barrier()
        if rank == 1:
            dist.recv(torch.ones(1), 0) if awaits_the_uploader else time.sleep(1.5)
        work = dist.all_reduce(x, async_op=True)
        for _ in range(150 * (rank == 0)):
            total = total + batch.clone().to("tpu")
        has_waited = work.is_completed()
        if rank == 0 and awaits_the_uploader:
            dist.send(torch.ones(1), 1)
        assert x.item() == 10 and torch.equal(total.cpu(), batch * (151 if rank == 0 else 1))
        return has_waited


@pytest.mark.parametrize("awaits_the_uploader", [False, True])
def test_uploads_wait_for_a_full_queue_unless_it_waits_for_them(ranks, awaits_the_uploader):
    assert ranks.run(uploads_behind_a_launch, awaits_the_uploader, timeout=100)[0] != awaits_the_uploader


def far_ahead():
    with fresh_world(2) as rank:
        dist.set_timeout(timedelta(seconds=60))
        x = known_sum()
        dist.set_timeout(timedelta(seconds=2))
        for _ in range(6):
            # Each launch is in time, though the last ends long after it was made.
            time.sleep(0.6 * (rank == 1))
            dist.all_reduce(x, dist.ReduceOp.SUM)
        total = x.item()
        dist.set_timeout(timedelta(seconds=60))
        dist.barrier()
        return total


def test_a_deep_queue_is_no_timeout(ranks):
    assert ranks.run(far_ahead, timeout=60) == [10 * 4**5] * 4


def a_step(how):
    def step(x):
        return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

    return {"compiled": torch.compile(step, backend="tpu"), "region": tpu_dist.spmd_safe(step)}.get(how, step)


def fails_deep_in_the_queue(folder, how):
    from tpu_dist._core import events, virtual, witnesses

    torch._dynamo.reset()
    with doomed_world(folder, timeout=600, TPU_DIST_HANDSHAKE="compile") as rank:
        x, step = torch.ones(1 << 16).to("tpu"), a_step(how)
        step(x).cpu()
        stall(1, seconds=1)
        if rank == 1:
            virtual.fail_launch(after=3)
        with pytest.raises(dist.DistBackendError) as caught:
            for _ in range(4):
                step(x)
            kept = [each._witness for each in gc.get_objects() if type(each) is events.Event]
            kept += [each for watch in witnesses._open for each in watch._pending]
            await_failure()
        release()
        return str(caught.value), max(each.untyped_storage().nbytes() for each in kept if each is not None)


@pytest.mark.parametrize("how", ["eager", "region", "compiled"])
def test_a_failure_deep_in_the_queue_is_found_without_keeping_large_results(ranks, tmp_path, how):
    for message, kept in ranks.run(fails_deep_in_the_queue, tmp_path, how, timeout=100):
        assert re.match(r"\w+ #5 on group .* failed on rank 1: ", message) and kept <= 16 << 10, message


def stalls_for_good(folder, how):
    torch._dynamo.reset()
    with doomed_world(folder, TPU_DIST_HANDSHAKE="compile"):
        x, step = known_sum(), a_step(how)
        step(x).cpu()
        dist.barrier()
        dist.set_timeout(timedelta(seconds=1))
        stall(1)
        with pytest.raises(tpu_dist.CollectiveTimeoutError) as caught:
            if how == "wait":
                dist.all_reduce(x, async_op=True).wait(timedelta(seconds=1))
            elif how == "barrier":
                dist.barrier()
            else:
                # Nobody waits for it. The next call hears of it.
                step(x)
                await_failure()
        release()
        torch.accelerator.synchronize()
        return str(caught.value)


@pytest.mark.parametrize("how", ["wait", "barrier", "eager", "region", "compiled"])
def test_a_launch_that_hangs_on_the_device_times_out(ranks, tmp_path, how):
    name = {"barrier": "barrier", "compiled": "graph"}.get(how, "all_reduce")
    for message in ranks.run(stalls_for_good, tmp_path, how, timeout=100):
        assert re.fullmatch(
            rf"{name} #\d on group .* at test_completion.py:\d+ timed out \(the timeout is 1s\): "
            r"every rank has launched it, but it has not finished on the device of ranks 0-3",
            message,
        ), message


def test_a_rank_that_reads_a_hung_launch_says_why_and_exits():
    output = failed_job("stalls_on_the_device")
    assert re.search(r"CollectiveTimeoutError: all_reduce #2 .* has not finished on the device", output), (
        output
    )
    assert "is stuck in a collective" in output


def fails_on_one_device(folder, how):
    from tpu_dist._core import virtual

    with doomed_world(folder, timeout=600) as rank:
        x = known_sum()
        if rank == 1:
            virtual.fail_launch()
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(dist.DistBackendError) as caught:
            while how == "poll" and not work.is_completed():
                time.sleep(0.01)
            if how == "unread":
                await_failure()
            work.wait(timedelta(seconds=600) if how == "wait" else timedelta(0))
        # The others' devices now finish it, with the wrong partner.
        release()
        if rank != 1:
            torch.accelerator.synchronize()
        assert work.is_completed() and not work.is_success()
    return str(caught.value)


@pytest.mark.parametrize("how", ["wait", "poll", "unread"])
def test_a_launch_that_fails_on_one_device_is_named_on_all(ranks, tmp_path, how):
    for message in ranks.run(fails_on_one_device, tmp_path, how, timeout=60):
        assert re.match(r"all_reduce #2 on group .* failed on rank 1: .*virtual slice", message), message


def test_a_barrier_does_not_pass_a_failure_in_the_last_of_many_launches():
    output = failed_job("fails_last_before_a_barrier")
    assert re.search(r"all_reduce #10 on group .* failed on rank \d: .*virtual slice", output), output
    assert "the barrier was passed" not in output


def test_a_launch_that_the_core_never_queues_is_named_on_all():
    output = failed_job("is_never_queued")
    for rank in range(2):
        assert re.search(rf"\[rank{rank}\]: .*all_reduce #2 .* failed on rank 1: ", output), output


def leaves_behind_stalls(seconds, timeout):
    with fresh_world(timeout), warnings.catch_warnings(record=True, action="always") as caught:
        x = known_sum()
        for launch, each in enumerate(seconds):
            stall(launch, each, after=launch)
        for _ in seconds:
            dist.all_reduce(x)
        dist.destroy_process_group()
        return any("waits for calls" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("seconds", "timeout", "warns"), [((4, 4, 4), 20, False), ((12,), 120, False), ((12,), 20, True)]
)
def test_a_rank_that_leaves_warns_only_after_half_its_timeout_with_no_progress(
    ranks, seconds, timeout, warns
):
    assert ranks.run(leaves_behind_stalls, seconds, timeout) == [warns] * 4
