"""torch's `reconfigure`: groups that grow and shrink, with members from several jobs."""

import gc
import itertools
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from forked import Job
from reference import MOVING, REDUCING, Case, values
from test_shrink import check_collectives, check_training, die, members

LIMIT = timedelta(seconds=120)


def swap(folder, name, value, among):
    """Each rank's text, passed through files, as a coordinator would pass it."""
    (folder / f"draft-{name}").write_text(value)
    (folder / f"draft-{name}").rename(folder / str(name))
    deadline = time.monotonic() + LIMIT.total_seconds()
    while not all((folder / str(each)).exists() for each in among):
        assert time.monotonic() < deadline, f"not all of {among} have come"
        time.sleep(0.005)
    return [(folder / str(each)).read_text() for each in among]


def handles_of(folder, step, rank, among, group=None):
    handle = dist._get_reconfigure_handle(group)
    return swap(folder, f"{step}-{rank}", handle, [f"{step}-{each}" for each in among])


def regroup(folder, step, rank, among, group=None):
    dist._reconfigure(step, handles_of(folder, step, rank, among, group), group).wait()


def follows_a_story(folder, backend, device):
    """What a rank sees of the default group as that changes."""
    rank, seen = int(os.environ["RANK"]), []
    dist.destroy_process_group()
    (folder := folder / backend).mkdir(exist_ok=True)
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=4, timeout=LIMIT, enable_reconfigure=True
    )
    try:
        seen.append((dist._supports_reconfigure(), dist.get_rank(), dist.get_world_size()))
        with pytest.raises(RuntimeError, match="reconfigure"):
            dist.all_reduce(torch.ones(1))
        for step, among in enumerate([[0, 1], [3, 1, 0], [2], [1, 2, 3, 0], [2, 0]]):
            if rank in among:
                regroup(folder, step, rank, among)
                x = values(torch.float32, (5,), rank, step).to(device)
                dist.all_reduce(x)
                dist.broadcast(y := torch.tensor([rank]).to(device), len(among) - 1)
                seen.append(
                    (dist.get_rank(), dist.get_world_size(), members(device, rank), x.tolist(), y.item())
                )
                assert seen[-1][:3] == (among.index(rank), len(among), among)
        handles = handles_of(folder, 9, rank, range(4))
        for wrong in ([], [handles[rank]] * 2, [handles[rank - 1]], [handles[rank], "text"]):
            with pytest.raises(RuntimeError):
                dist._reconfigure(9, wrong)
        dist._reconfigure(9, set(handles)).wait()
        assert members(device, rank) == sorted(range(4), key=handles.__getitem__)
        swap(folder, f"end-{rank}", "", [f"end-{each}" for each in range(4)])
        dist._reconfigure(10 + rank, [dist._get_reconfigure_handle()]).wait()
        with pytest.raises(RuntimeError, match="already used"):
            dist._reconfigure(10 + rank, [dist._get_reconfigure_handle()]).wait()
        seen.append(members(device, rank))
    finally:
        dist.destroy_process_group()
    return seen


def test_the_default_group_changes_as_gloos_does(ranks, tmp_path, device):
    gloos = ranks.run(follows_a_story, tmp_path, "gloo", "cpu")
    assert ranks.run(follows_a_story, tmp_path, "tpu_dist", device) == gloos


def uses_everything(folder, device):
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("tpu_dist", timeout=LIMIT, enable_reconfigure=True)
    try:
        own_slice = dist.new_group()
        if rank < 2:
            regroup(folder, 0, rank, [0, 1])
            Case("all_reduce").check(device, dist.new_group())
        regroup(folder, 1, rank, [3, 2, 1, 0])
        check_collectives(device)
        check_training(device)
        pair = dist.new_group([0, 2])
        if rank % 2:
            assert members(device, rank, pair) == [3, 1]
        x = functional.all_gather_single(torch.tensor([rank]).to(device), 0, dist.group.WORLD)
        assert x.tolist() == [3, 2, 1, 0]
        before, sums = tpu_dist.stats()["device_calls"], torch.tensor([rank + 1.0]).to(device)
        dist.all_reduce(sums, group=own_slice)
        assert (sums.item(), tpu_dist.stats()["device_calls"] - before) == (10, device == "tpu")
    finally:
        dist.destroy_process_group()


def test_a_reconfigured_group_takes_every_call_and_ddp_and_has_subgroups(ranks, tmp_path, device):
    ranks.run(uses_everything, tmp_path, device)


def lacks_a_member(folder, absent):
    rank, group = dist.get_rank(), tpu_dist.reconfigurable_group(LIMIT)
    handles = handles_of(folder, 0, rank, range(4), group)
    if rank != absent:
        # Rank 0 gives up first, and tells the others.
        timeout = timedelta(seconds=1 if absent == 0 else 3 if rank == 0 else 100)
        with pytest.raises(dist.DistBackendError, match="reconfigure with uuid 0") as caught:
            dist._reconfigure(0, handles, group, timeout)
        if absent == 0 or rank == 0:
            assert isinstance(caught.value, tpu_dist.CollectiveTimeoutError) and absent in caught.value.ranks
        with pytest.raises(dist.DistBackendError, match="last reconfigure failed"):
            dist.all_reduce(torch.ones(1), group=group)
    regroup(folder, 1, rank, range(4), group)
    assert members("cpu", rank, group) == [0, 1, 2, 3]
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_member_that_never_comes_is_named_and_the_next_try_works(ranks, tmp_path, absent):
    ranks.run(lacks_a_member, tmp_path, absent)


def leaves_calls_behind(folder, device):
    rank, group = dist.get_rank(), tpu_dist.reconfigurable_group(LIMIT)
    regroup(folder, 0, rank, range(4), group)
    if rank < 3:
        stalled = dist.all_reduce(torch.ones(3).to(device), group=group, async_op=True)
        regroup(folder, 1, rank, range(3), group)
        with pytest.raises(dist.DistBackendError):
            stalled.wait()
        assert members(device, rank, group) == [0, 1, 2]
    dist.barrier()
    if rank == 0:
        group.abort()
    if rank < 3:
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(torch.ones(3).to(device), group=group)
    regroup(folder, 2, rank, range(4), group)
    assert members(device, rank, group) == [0, 1, 2, 3]
    dist.barrier()
    dist.destroy_process_group(group)


def test_it_goes_on_after_a_stalled_call_and_after_an_abort(ranks, tmp_path, device):
    ranks.run(leaves_calls_behind, tmp_path, device)


def differs_in_its_secret(folder):
    rank, group = dist.get_rank(), tpu_dist.reconfigurable_group(LIMIT)
    with mock.patch.dict(os.environ, TPU_DIST_RECONFIGURE_SECRET="ours" if rank < 3 else "another"):
        with pytest.raises(dist.DistBackendError) as caught:
            regroup(folder, 0, rank, range(4), group)
        assert rank or "rank 3: it is forged" in str(caught.value), caught.value
        assert rank or "the same TPU_DIST_RECONFIGURE_SECRET" in str(caught.value)
        if rank < 3:
            regroup(folder, 1, rank, range(3), group)
            assert members("cpu", rank, group) == [0, 1, 2]
    dist.barrier()
    dist.destroy_process_group(group)


def test_members_must_share_the_secret_if_they_have_one(ranks, tmp_path):
    ranks.run(differs_in_its_secret, tmp_path)


def is_given_bad_handles():
    group = tpu_dist.reconfigurable_group()
    own = dist._get_reconfigure_handle(group)
    dist._reconfigure(0, [own], group).wait()
    for handles, words in [
        ([], "1 to 65536 handles, not 0"),
        ([own] * 65537, "not 65537"),
        ([own, own], "handle 1 is on the list twice"),
        ([own, "gloo:0:1:0:host"], "handle 1, .* is not from this version"),
        ([own, own + "0" * 10**6], "handle 1, .{130}, is not"),
        ([own, own.rpartition("/")[0] + "/é:1"], "handle 1"),
        ([own.replace("/1/", "/2/")], "handle 0"),
        (["tpu_dist/1/1/127.0.0.1:1"], "own handle is not on the list"),
    ]:
        with pytest.raises(ValueError, match=words):
            dist._reconfigure(1, handles, group)
    assert members("cpu", 5, group) == [5]
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        dist._get_reconfigure_handle(group)


def test_a_bad_list_is_refused_and_changes_nothing(ranks):
    ranks.run(is_given_bad_handles)


def waits_for_nobody():
    group, other = (tpu_dist.reconfigurable_group(LIMIT) for _ in range(2))
    handles = [dist._get_reconfigure_handle(each) for each in (group, other)]
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dist._reconfigure(0, handles[:: 1 if dist.get_rank() % 2 else -1], group)
    for each in (group, other):
        dist.destroy_process_group(each)


def test_ctrl_c_ends_a_reconfigure(ranks):
    ranks.run(waits_for_nobody, timeout=60)


def holdings():
    gc.collect()
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1][3] == "s"]
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), len(shared)


def changes_often(folder):
    rank, group, steps = dist.get_rank(), tpu_dist.reconfigurable_group(LIMIT), itertools.count()

    def cycle():
        for among in ([0, 1, 2, 3], [3, 1], [2, 1, 0]):
            step = next(steps)
            if rank in among:
                regroup(folder, step, rank, among, group)
                x, place = torch.full((1000,), float(rank)), among.index(rank)
                dist.all_reduce(x, group=group, async_op=True).wait()
                sent = dist.isend(x.clone(), group=group, group_dst=(place + 1) % len(among))
                dist.recv(x, group=group, group_src=(place - 1) % len(among))
                assert sent.wait() and x[0] == sum(among)
        with pytest.raises(dist.DistBackendError, match="nothing listens"):
            dist._reconfigure(next(steps), [gone, dist._get_reconfigure_handle(group)], group)

    # Half of the members count as another job's, so that both TCP and shared memory are used.
    with mock.patch.dict(os.environ, TPU_DIST_ATTEMPT_ID=str(rank // 2)):
        dist._get_reconfigure_handle(group)
    gone = dist._get_reconfigure_handle(other := tpu_dist.reconfigurable_group())
    dist.destroy_process_group(other)
    cycle()
    before = holdings()
    for _ in range(10):
        cycle()
    deadline = time.monotonic() + 30
    while any(now > then for now, then in zip(holdings(), before, strict=True)):
        assert time.monotonic() < deadline, f"threads, descriptors and mappings: {before}, then {holdings()}"
        time.sleep(0.1)
    dist.destroy_process_group(group)


def test_many_changes_leave_no_thread_socket_or_shared_memory(ranks, tmp_path):
    ranks.run(changes_often, tmp_path)


def outlives_another_job(device):
    """Each job is a slice of two. The first rank of each is in one group, and the second in another."""

    def slice_of(number):
        def main(job, rank):
            group, folder = tpu_dist.reconfigurable_group(LIMIT), first.folder
            me, total = f"{number}.{rank}", values(torch.float32, (7,), 0, rank)

            def check(step, among):
                regroup(folder, step, me, [f"{each}.{rank}" for each in among], group)
                assert dist.get_rank(group) == among.index(number)
                x = values(torch.float32, (7,), number, rank).to(device)
                dist.all_reduce(x, group=group)
                assert torch.equal(x.cpu(), sum(values(torch.float32, (7,), each, rank) for each in among))
                Case("all_reduce").check(device)

            if number < 2:
                check(0, [1, 0])
                assert tpu_dist.stats()["dcn_bytes"] > 0
                stale = handles_of(folder, "stale", me, [f"1.{rank}", f"0.{rank}"], group)
            if number == 1:
                dist.barrier()
                die()
            if number == 0:
                with pytest.raises(tpu_dist.PeerLostError, match="rank 0") as caught:
                    dist.all_reduce(total.to(device), group=group)
                assert caught.value.ranks == (0,) and tpu_dist.lost_ranks(group) == [0]
                assert dist.shrink_group([0], group) is group and members(device, 9, group) == [9]
                with pytest.raises(tpu_dist.PeerLostError, match="rank 0 has exited"):
                    dist._reconfigure(1, stale, group)
                for name in REDUCING + MOVING:
                    Case(name).check(device)
            check(2, [0, 2])
            return os.environ["TPU_DIST_JOB_SECRET"], tpu_dist.stats()["device_calls"]

        return main

    first, second, third = (Job(slice_of(each), [0, 0], TPU_DIST_ATTEMPT_ID=str(each)) for each in range(3))
    with first, second, third:
        return first.results(), third.results()


def test_a_slice_outlives_another_job_and_takes_in_a_third(forkers, device):
    first, third = forkers[device].run(outlives_another_job, device)
    assert first[0][0] != third[0][0]
    assert all(bool(launches) == (device == "tpu") for _, launches in first + third)
