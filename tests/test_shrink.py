"""`dist.shrink_group`: the survivors of a loss go on."""

import json
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from faults import warm_compiler
from forked import Job
from reference import MOVING, REDUCING, Case, values
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

HOSTS = [0, 0, 1, 1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def members(device, rank, group=None):
    """The rank that each member began the job with."""
    ranks = torch.zeros(dist.get_world_size(group), dtype=torch.int32).to(device)
    dist.all_gather_single(ranks, torch.tensor([rank], dtype=torch.int32).to(device), group)
    return ranks.tolist()


def check_collectives(device, group=None):
    for name in REDUCING + MOVING:
        for place in {"cpu", device}:
            Case(name).check(place, group)
    dist.barrier(group)


def check_training(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    alone, model = nn.Linear(6, 3), nn.Linear(6, 3).to(device)
    model.load_state_dict(alone.state_dict())
    batch = values(torch.float32, (size, 4, 6))
    parallel = DistributedDataParallel(model)
    parallel(batch[rank].to(device)).square().mean().backward()
    alone(batch).square().mean().backward()
    torch.testing.assert_close(model.weight.grad.cpu(), alone.weight.grad)


def lose(victims, device, rank):
    """The victims die between two calls that they all have made before."""
    x = torch.ones(3).to(device)
    dist.all_reduce(x)
    x.cpu()
    dist.barrier()
    if rank in victims:
        time.sleep(0.3)
        die()
    with pytest.raises(tpu_dist.PeerLostError) as caught:
        dist.all_reduce(torch.ones(3))
    assert caught.value.ranks and set(caught.value.ranks) <= set(victims), caught.value


def outlives(victims, device):
    def main(job, rank):
        kept = values(torch.float32, (5,), rank).to(device) * 2
        older = dist.new_group([0, 1, 2, 3])
        lose(victims, device, rank)
        while True:
            try:
                assert dist.shrink_group(tpu_dist.lost_ranks()) is dist.group.WORLD
                left = members(device, rank)
                break
            except tpu_dist.PeerLostError:
                pass
        assert left[dist.get_rank()] == rank and older not in dist.distributed_c10d._world.pg_map
        dist.all_reduce(kept)
        assert torch.equal(kept.cpu(), sum(values(torch.float32, (5,), each) * 2 for each in left))
        check_collectives(device)
        check_training(device)
        pair = dist.new_group([0, len(left) - 1])
        if rank in (left[0], left[-1]):
            assert members(device, rank, pair) == [left[0], left[-1]]
        assert members(device, rank, init_device_mesh(device, (len(left),)).get_group()) == left
        dist.barrier()
        dist.destroy_process_group()
        return left

    survivors = [rank for rank in range(4) if rank not in victims]
    with Job(main, HOSTS) as job:
        assert job.results(survivors) == [survivors] * len(survivors)


@pytest.mark.parametrize("victims", [[0], [2], [0, 1]], ids=["rank 0", "a leader", "the first host"])
def test_the_default_group_goes_on_without(forkers, device, victims):
    forkers[device].run(outlives, victims, device)


def fuses_before_a_loss():
    def summed(x):
        with tpu_dist.spmd_safe():
            return functional.all_reduce(x.tanh(), "sum", dist.group.WORLD) + 1

    def main(job, rank):
        compiled = torch.compile(summed, backend="tpu")

        def check(left):
            wanted = sum(values(torch.float32, (4,), each).tanh() for each in left) + 1
            for function in (summed, compiled, compiled):
                torch.testing.assert_close(
                    function(values(torch.float32, (4,), rank).to("tpu")).cpu(), wanted
                )

        check(range(4))
        lose([1], "tpu", rank)
        dist.shrink_group(tpu_dist.lost_ranks())
        check([0, 2, 3])
        with pytest.raises(ValueError, match="does not fit the 3 ranks that are left"):
            tpu_dist.init_device_mesh("tpu", (2, 2))
        return members("tpu", rank, tpu_dist.init_device_mesh("tpu", (1, 3), lockstep=True).get_group(1))

    warm_compiler()
    with Job(main, HOSTS) as job:
        assert job.results([0, 2, 3]) == [[0, 2, 3]] * 3


def test_fused_graphs_regions_and_our_meshes_go_on_through_the_host(forkers):
    forkers["tpu"].run(fuses_before_a_loss)


def loses_one_after_another():
    def main(job, rank):
        found = []
        for victim in (0, 3, 1):
            lose([victim], "cpu", rank)
            found.append(tpu_dist.lost_ranks())
            dist.shrink_group(found[-1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
            found.append(members("cpu", rank))
        return found

    with Job(main, [0, 1, 1, 2, 3]) as job:
        assert job.results([2, 4]) == [[[0], [1, 2, 3, 4], [2], [1, 2, 4], [0], [2, 4]]] * 2


def test_a_shrunk_group_shrinks_again_and_counts_by_its_own_ranks(forkers):
    forkers["cpu"].run(loses_one_after_another)


def loses_one_during_a_shrink(how, has_thread):
    """Rank 0 shrinks when it has heard of one loss, and the others when they have heard of two."""

    def main(job, rank):
        dist.barrier()
        if has_thread:
            threading.Thread(target=signal.pause).start()
        if rank >= 3:
            time.sleep(0.3) if rank == 4 else job.fetch("heard")
            return die() if how == "killed" else dist.destroy_process_group()
        while len(lost := tpu_dist.lost_ranks()) < (1 if rank == 0 else 2):
            time.sleep(0.01)
        dist.shrink_group(lost)
        if rank == 0:
            job.post("heard")
            with pytest.raises(tpu_dist.PeerLostError, match="rank 3 "):
                dist.barrier()
            dist.shrink_group(tpu_dist.lost_ranks())
        # gloo meets through the group's store, which must be the same one after one shrink and after two.
        return members("cpu", rank), members("cpu", rank, dist.new_group(backend="gloo"))

    with Job(main, [0, 1, 2, 2, 2] if how == "killed" else range(5), GLOO_SOCKET_IFNAME="lo") as job:
        assert job.results([0, 1, 2], timeout=40) == [[[0, 1, 2]] * 2] * 3


@pytest.mark.parametrize(("how", "has_thread"), [("killed", False), ("left", False), ("left", True)])
def test_survivors_that_have_heard_of_different_losses_come_together(forkers, how, has_thread):
    forkers["cpu"].run(loses_one_during_a_shrink, how, has_thread)


def leaves_in_good_order(device):
    def main(job, rank):
        x = values(torch.float32, (100_000,), rank).to(device)
        work = dist.all_reduce(x, async_op=True)
        if rank == 1:
            return dist.destroy_process_group()
        dist.shrink_group([1])
        work.wait()
        assert torch.equal(x.cpu(), sum(values(torch.float32, (100_000,), each) for each in range(4)))
        check_collectives(device)
        return members(device, rank)

    with Job(main, HOSTS) as job:
        assert job.results() == [[0, 2, 3], None, [0, 2, 3], [0, 2, 3]]


def test_calls_under_way_finish_when_a_rank_leaves_in_good_order(forkers, device):
    forkers[device].run(leaves_in_good_order, device)


def shrinks_a_subgroup(device):
    def main(job, rank):
        group = dist.new_group([1, 2, 3])
        if rank in (1, 3):
            group = dist.shrink_group([1], group)
            assert dist.get_process_group_ranks(group) == members(device, rank, group) == [1, 3]
            check_collectives(device, group)
            x = torch.tensor([rank]).to(device)
            dist.broadcast(x, 3, group)
            assert x.item() == 3
        before = tpu_dist.stats()["device_calls"]
        assert members(device, rank) == members(device, rank, dist.new_group()) == [0, 1, 2, 3]
        return tpu_dist.stats()["device_calls"] - before

    with Job(main, HOSTS) as job:
        assert job.results() == [2 * (device == "tpu")] * 4


def test_a_shrunk_subgroup_leaves_the_other_groups_as_they_were(forkers, device):
    forkers[device].run(shrinks_a_subgroup, device)


def stalls_after_a_loss():
    def main(job, rank):
        lose([0], "cpu", rank)
        dist.shrink_group(tpu_dist.lost_ranks())
        dist.barrier()
        if rank == 3:
            return None
        with pytest.raises(tpu_dist.CollectiveTimeoutError) as caught:
            dist.monitored_barrier(timeout=timedelta(seconds=1))
        return caught.value.ranks, str(caught.value)

    with Job(main, [0, 1, 2, 3]) as job:
        for ranks, text in job.results([1, 2]):
            assert ranks == [3] and "rank 3  last called #1 barrier" in text, text
        # The record of the loss gives way to that of the stall.
        deadline, record = time.monotonic() + 10, job.folder / "flight" / "rank-1.json"
        while json.loads(record.read_text().splitlines()[0])["at_fault"] != [3]:
            assert time.monotonic() < deadline, record.read_text()
            time.sleep(0.05)


def test_a_stall_is_still_diagnosed_once_rank_0_has_gone(forkers):
    forkers["cpu"].run(stalls_after_a_loss)


def shrinks_into_a_failed_group(device):
    """Rank 0 has shrunk, and has failed the smaller group for a second loss, before the others make it."""

    def main(job, rank):
        lose([3], device, rank)
        lost = tpu_dist.lost_ranks()
        job.post(f"heard-{rank}")
        if rank == 2:
            job.fetch("heard-0"), job.fetch("heard-1")
            die()
        if rank == 1:
            job.fetch("failed")
        dist.shrink_group(lost)
        with pytest.raises(tpu_dist.PeerLostError, match="rank 2 "):
            dist.all_reduce(torch.ones(1))
        if rank == 0:
            job.post("failed")
        dist.shrink_group(tpu_dist.lost_ranks())
        return members(device, rank)

    with Job(main, HOSTS) as job:
        assert job.results([0, 1]) == [[0, 1]] * 2


def test_a_second_loss_is_raised_by_the_next_call_and_not_by_the_shrink(forkers, device):
    forkers[device].run(shrinks_into_a_failed_group, device)
