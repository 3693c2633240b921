"""Subgroups, and the vote on their route."""

import json
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from pool import fresh_world
from reference import Case, values
from test_collectives import counted
from torch.distributed.device_mesh import DeviceMesh


def own_group(partition):
    groups = [dist.new_group(members, sort_ranks=False) for members in partition]
    return next(group for group, members in zip(groups, partition, strict=True) if dist.get_rank() in members)


def overlapping(device):
    with (
        fresh_world(TPU_DIST_VOTE_GRACE="0.2") as rank,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for members in ([0, 1], [1, 2], [2, 3], [0, 1, 2], [3]):
            group = dist.new_group(members)
            for name in ("all_reduce", "all_gather") if rank in members else ():
                Case(name).check(device, group)
            dist.barrier()
        return [str(warning.message) for warning in caught if "tpu_dist" in str(warning.message)]


def test_overlapping_groups_work_while_the_other_ranks_idle(ranks, device):
    told = ranks.run(overlapping, device)
    assert [len(messages) for messages in told] == ([2, 3, 3, 1] if device == "tpu" else [0] * 4)
    assert device == "cpu" or "3 does not divide 4" in told[0][1]


def siblings(device, mode):
    with fresh_world(TPU_DIST_SUBGROUPS=mode, TPU_DIST_VOTE_GRACE="30"):
        group, on_device, votes = own_group([[2, 0], [1, 3]]), counted("device_calls"), counted("votes_won")
        dist.barrier(group)
        for name in ("all_gather_single", "broadcast", "all_gather_single"):
            # The siblings' roots differ, which the module does not show.
            Case(name, root=dist.get_rank() % 2).check(device, group)
        return on_device(), votes()


@pytest.mark.parametrize(
    ("device", "mode", "counts"),
    [("cpu", "vote", (0, 0)), ("tpu", "vote", (3, 3)), ("tpu", "lockstep", (3, 1)), ("tpu", "host", (0, 0))],
)
def test_siblings_that_agree_share_a_launch(ranks, device, mode, counts):
    assert ranks.run(siblings, device, mode) == [counts] * 4


def drifting():
    with fresh_world(TPU_DIST_VOTE_GRACE="1") as rank, warnings.catch_warnings(action="ignore"):
        group, x = own_group([[0, 1], [2, 3]]), torch.ones(3).to("tpu")
        on_device, lost = counted("device_calls"), counted("votes_lost")
        dist.barrier()
        for _ in range(3):
            dist.all_reduce(x, group=group)
        agreed = on_device()
        Case("all_reduce" if rank < 2 else "all_gather").check("tpu", group)
        for _ in range(30 if rank < 2 else 0):
            Case("all_reduce").check("tpu", group)
        dist.monitored_barrier()
        Case("all_reduce").check("tpu")
        return agreed, lost(), on_device()


def test_siblings_that_drift_apart_take_the_host_and_come_back(ranks):
    assert ranks.run(drifting) == [(3, 31, 4)] * 2 + [(3, 1, 4)] * 2


def splitting(device):
    with fresh_world() as rank, warnings.catch_warnings(action="ignore"):
        three = dist.split_group(split_ranks=[[3, 0, 2]])
        assert (three == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 1)
        if rank != 1:
            order = torch.empty(3, device=device)
            dist.all_gather_single(order, torch.tensor([float(rank)]).to(device), group=three)
            assert order.tolist() == dist.get_process_group_ranks(three) == [3, 0, 2]
            Case("all_reduce").check(device, dist.split_group(three, [[0, 2], [1]]))


def test_split_and_nested_groups(ranks, device):
    ranks.run(splitting, device)


def mesh_order(device):
    with fresh_world() as rank:
        mesh, order = (
            DeviceMesh(device, [[3, 1], [0, 2]], preserve_rank_order=True),
            torch.empty(2, device=device),
        )
        dist.all_gather_single(order, torch.tensor([float(rank)]).to(device), group=mesh.get_group(1))
        return order.tolist()


def test_a_mesh_keeps_its_rank_order(ranks, device):
    assert ranks.run(mesh_order, device) == [[0, 2], [3, 1], [0, 2], [3, 1]]


def threads(device):
    with fresh_world(TPU_DIST_VOTE_GRACE="0.3") as rank, warnings.catch_warnings(action="ignore"):
        groups = [
            dist.group.WORLD,
            dist.new_group(),
            own_group([[0, 1], [2, 3]]),
            own_group([[0, 2], [1, 3]]),
        ]

        def work(index):
            for step in range(15):
                time.sleep(0.002 * ((rank * 7 + index * 3 + step) % 5))
                x = values(torch.float32, (8,), rank, index, step).to(device)
                dist.all_reduce(x, group=groups[index])
                members = dist.get_process_group_ranks(groups[index])
                assert torch.equal(
                    x.cpu(), sum(values(torch.float32, (8,), member, index, step) for member in members)
                )

        with ThreadPoolExecutor(4) as executor:
            list(executor.map(work, range(4)))


def test_groups_in_several_threads(ranks, device):
    ranks.run(threads, device)


def beside_gloo(device):
    with fresh_world(backend="gloo") as rank:
        part, whole = dist.new_group([1, 3], backend="tpu_dist"), dist.new_group(backend="tpu_dist")
        if rank % 2:
            Case("all_gather").check(device, part)
        Case("all_reduce").check(device, whole)
    with fresh_world(backend="cpu:gloo,tpu:tpu_dist"):
        ours = counted("device_calls")
        Case("all_reduce").check(device)
        assert ours() == (device == "tpu")


def test_our_groups_beside_another_backend(ranks, device):
    ranks.run(beside_gloo, device)


def no_backend_named():
    with fresh_world(backend=None):
        Case("all_reduce").check("cpu")
        Case("all_reduce").check("tpu")
        return dist.get_backend()


def test_the_default_backend_is_ours_for_both_devices(ranks):
    assert ranks.run(no_backend_named) == ["tpu_dist"] * 4


def gathered_into_one(device):
    with fresh_world() as rank, warnings.catch_warnings(action="ignore"):
        for group, members in ((None, range(4)), (dist.new_group([3, 1], sort_ranks=False), [3, 1])):
            if rank in members:
                whole = torch.zeros(len(members), 3).to(device) if rank == 1 else None
                dist.gather_single(values(torch.float32, (3,), rank).to(device), whole, dst=1, group=group)
                wanted = torch.stack([values(torch.float32, (3,), member) for member in members])
                assert rank != 1 or torch.equal(whole.cpu(), wanted)
            dist.barrier()


def test_a_root_gathers_into_one_tensor_in_its_groups_order(ranks, device):
    ranks.run(gathered_into_one, device)


def recorded_by_torch():
    def count(backend):
        trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend=backend))
        return len(trace.get("entries", []))

    with fresh_world():
        groups, added = {"tpu_dist": None, "gloo": dist.new_group(backend="gloo")}, {}
        for backend, group in groups.items():
            before = count(backend)
            dist.all_reduce(torch.ones(1), group=group)
            added[backend] = count(backend) - before
        return added


def test_torchs_flight_recorder_does_not_record_our_calls_again(ranks):
    assert ranks.run(recorded_by_torch) == [{"tpu_dist": 0, "gloo": 1}] * 4


def staged_traffic(device):
    x = values(torch.float32, (1 << 20,), dist.get_rank()).to(device)
    dist.all_reduce(x.clone())
    dist.barrier()
    crossed = counted("dcn_bytes")
    dist.all_reduce(x)
    assert torch.equal(x.cpu(), sum(values(torch.float32, (1 << 20,), rank) for rank in range(4)))
    return crossed()


def test_a_reduction_crosses_between_slices_once_each_way(two_slices, device):
    assert sum(two_slices.run(staged_traffic, device)) == pytest.approx(2 * 4 << 20, rel=1e-3)


def chained(device):
    with fresh_world(TPU_DIST_SUBGROUPS="host") as rank:
        group, matrix = own_group([[0, 1], [2, 3]]), values(torch.float32, (4, 2), rank).to(device)
        total = sum(values(torch.float32, (4, 2), member) for member in dist.get_process_group_ranks(group))
        time.sleep(0.2 * (rank % 2))
        # The first and last calls take the memory as it is, on the CPU. The others stage a strided view.
        views = [matrix, matrix[:, 0], matrix[:, 0], matrix]
        [dist.all_reduce(view, group=group, async_op=True) for view in views][-1].wait()
        assert torch.equal(matrix.cpu(), total * torch.tensor([8, 2]))

        first, second = (values(torch.float32, (4, 2), rank).to(device)[:, 1] for _ in range(2))
        [dist.all_reduce(view, group=group, async_op=True) for view in (first, second)][-1].wait()
        assert torch.equal(first.cpu(), total[:, 1])


def test_asynchronous_calls_on_staged_tensors_see_each_others_results(ranks, device):
    ranks.run(chained, device)
