"""Groups that no module can serve, whose collectives run as rings of transfers."""

import copy
import os
import re
import signal
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from forked import Job
from pool import fresh_world
from reference import COMPLEX, MOVING, OPS, REDUCING, Case, is_meaningful, values
from test_collectives import counted
from test_faults import doomed_world
from test_groups import own_group
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

KINDS = [
    Case(name, dtype, shape, layout=layout, uneven=uneven, asynchronous=uneven)
    for name in REDUCING + MOVING
    for dtype, shape, layout, uneven in [
        (torch.float32, (25, 2), "dense", False),
        (torch.bfloat16, (2, 2), "transposed", True),
    ]
] + [Case(name, COMPLEX[0], ()) for name in ("all_reduce", "all_gather", "broadcast")]
ARITHMETIC = [
    Case(name, dtype, (4,), op)
    for name, dtype, ops in [
        ("reduce_scatter_single", torch.float16, OPS),
        ("reduce_scatter_single", torch.int64, OPS),
        ("all_reduce", torch.bool, ["SUM", "MIN"]),
        ("all_reduce", torch.int8, ["AVG"]),
        ("all_reduce", torch.float8_e4m3fn, ["SUM"]),
        ("all_reduce", torch.float64, ["AVG", "PREMUL_SUM"]),
    ]
    for op in ops
    if is_meaningful(op, dtype)
]
UNEVEN = [
    Case(name, dtype, shape, op, uneven=True)
    for name, dtype, shape, op in [
        ("reduce_scatter", torch.int64, (1, 3), "AVG"),
        ("reduce_scatter", torch.float16, (1,), "PREMUL_SUM"),
        ("reduce_scatter", COMPLEX[0], (1, 2), "SUM"),
        ("all_to_all_single", torch.float64, (1, 3), "SUM"),
        ("all_to_all", torch.bool, (1,), "SUM"),
        ("all_gather", COMPLEX[0], (1, 2), "SUM"),
        ("gather", torch.float8_e4m3fn, (1, 2), "SUM"),
    ]
]


def on_three(cases):
    with fresh_world(TPU_DIST_TRANSFERS="all") as rank, warnings.catch_warnings(action="ignore"):
        group, rings, staged = own_group([[2, 0, 3], [1]]), counted("ring_calls"), counted("staged_bytes")
        for case in cases if rank != 1 else ():
            case.check("tpu", group)
        return rings(), staged()


@pytest.mark.parametrize("cases", [KINDS, ARITHMETIC, UNEVEN], ids=["kinds", "arithmetic", "uneven"])
def test_a_ring_gives_what_one_process_does(ranks, cases):
    assert ranks.run(on_three, cases) == [(len(cases) * (rank != 1), 0) for rank in range(4)]


def large(rank, *seed):
    return values(torch.float32, (130, 130), rank, *seed)


def swap_rows(rank, group, rows, step):
    """`rows[sender][receiver]`. It gives the call's work, its output, and what that should be."""
    sent = [values(torch.float32, (sum(rows[each]), 130), each, step) for each in range(3)]
    parts = [sent[each].split(rows[each])[rank] for each in range(3)]
    output, wanted = torch.empty(sum(map(len, parts)), 130, device="tpu"), torch.cat(parts)
    splits = [len(part) for part in parts], rows[rank]
    return dist.all_to_all_single(output, sent[rank].to("tpu"), *splits, group, True), output, wanted


def skewed():
    from unittest import mock

    from tpu_dist import _operands

    with (
        fresh_world() as rank,
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(_operands, "_select", side_effect=AssertionError("an index on the host")),
    ):
        group, compiles = own_group([[0, 1, 2], [3]]), []
        # The last sizes are all new, and are made of the octal digits of the earlier ones.
        for step, (one, other) in enumerate(
            [(0o321, 0o112), (0o312, 0o121), (0o322, 0o111)][: 3 * (rank < 3)]
        ):
            rows = [[one, other, 0], [0, one, other], [other, 0, one]]
            moved, compiled = counted("transferred_bytes"), counted("modules_compiled")
            work, output, wanted = swap_rows(rank, group, rows, step)
            work.wait()
            assert torch.equal(output.cpu(), wanted) and moved() == other * 130 * 4
            compiles.append(compiled())
        if rank < 3:
            rows, moved = [200, 0, 3], counted("transferred_bytes")
            parts = [
                [values(torch.float32, (count, 130), each, count) for count in rows] for each in range(3)
            ]
            output = torch.empty(rows[rank], 130, device="tpu")
            dist.reduce_scatter(output, [part.to("tpu") for part in parts[rank]], group=group)
            assert torch.equal(output.cpu(), sum(each[rank] for each in parts))
            assert moved() == (sum(rows) - rows[rank]) * 130 * 4
        return compiles


def test_uneven_parts_travel_with_no_padding_and_new_sizes_compile_nothing(ranks):
    for first, _, last in ranks.run(skewed)[:3]:
        assert first > 0 == last


def routes(transfers):
    with (
        fresh_world(TPU_DIST_TRANSFERS=transfers) as rank,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        group, seen = own_group([[0, 1, 2], [3]]), []
        for tensor in (large, lambda rank: large(rank)[:100]) if rank < 3 else ():
            staged, x = counted("staged_bytes"), tensor(rank).to("tpu")
            dist.all_reduce(x, group=group)
            assert torch.equal(x.cpu(), sum(map(tensor, range(3))))
            seen.append(staged() // x.nbytes)
        return seen, [str(each.message) for each in caught if "tpu_dist" in str(each.message)]


@pytest.mark.parametrize(
    ("transfers", "staged", "reason"),
    [("", [0, 2], "in a ring"), ("host", [2, 2], "TPU_DIST_TRANSFERS is host")],
)
def test_what_goes_through_the_host_is_counted_and_its_cost_is_said_once(ranks, transfers, staged, reason):
    for seen, (warning,) in ranks.run(routes, transfers)[:3]:
        assert seen == staged and reason in warning and "staged_bytes" in warning


def overlapping():
    """Rings of different groups run at once, whichever each rank starts first."""
    with fresh_world() as rank, warnings.catch_warnings(action="ignore"):
        members, rings = [[0, 1, 2], [1, 2, 3]], counted("ring_calls")
        groups = [(dist.new_group(each), each) for each in members][:: 1 if rank % 2 else -1]
        calls = [
            (large(rank, step).to("tpu"), step, *each)
            for step in range(3)
            for each in groups
            if rank in each[1]
        ]
        works = [dist.all_reduce(x, group=group, async_op=True) for x, _, group, _ in calls]
        for work, (x, step, _, each) in zip(works, calls, strict=True):
            work.wait()
            assert torch.equal(x.cpu(), sum(large(other, step) for other in each))
        return rings()


def test_overlapping_groups_need_no_common_order(ranks):
    assert ranks.run(overlapping) == [3, 6, 6, 3]


def behind_a_launch(is_uneven):
    """Rank 0's device waits for the others in a collective of the world, and they for it in the ring."""
    with fresh_world() as rank, warnings.catch_warnings(action="ignore"):
        group, one, x = (
            own_group([[0, 1, 2], [3]]),
            torch.ones(1).to("tpu"),
            large(rank)[:129].repeat(2, 1).to("tpu"),
        )
        dist.all_reduce(one)
        staged, outputs = counted("staged_bytes"), [torch.empty(86, 130, device="tpu")]
        time.sleep(0.3 * (rank > 0))
        if rank < 3 and is_uneven:
            parts = [large(each)[:rows] for each, rows in enumerate([3, 0, 130])]
            outputs, wanted = [torch.empty(part.shape, device="tpu") for part in parts], torch.cat(parts)
            work = dist.all_gather(outputs, parts[rank].to("tpu"), group, async_op=True)
        elif rank < 3:
            work = dist.reduce_scatter_single(outputs[0], x, group=group, async_op=True)
            wanted = sum(map(large, range(3)))[:129].repeat(2, 1).chunk(3)[rank]
        if rank in (1, 2):
            work.wait()
        dist.all_reduce(one)
        assert one.item() == 16
        if rank < 3:
            work.wait()
            assert torch.equal(torch.cat(outputs).cpu(), wanted)
        return staged() > 0


@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_ring_that_would_queue_behind_a_waiting_launch_takes_the_host(ranks, is_uneven):
    assert ranks.run(behind_a_launch, is_uneven) == [True, True, True, False]


def retired_meanwhile(folder):
    """Rank 0 is in a ring when the device route fails, and rank 1 comes to the call only after that."""
    with doomed_world(folder, TPU_DIST_VOTE_GRACE="0.2") as rank, warnings.catch_warnings(action="ignore"):
        group, x = own_group([[0, 1], [2, 3]]), large(rank).to("tpu")
        doomed = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 2:
            time.sleep(1)
            with pytest.raises(tpu_dist.CollectiveTimeoutError):
                dist.all_reduce(x, group=doomed)
        elif rank < 2:
            time.sleep(4 * rank)
            dist.all_reduce(x, group=group)
            assert torch.equal(x.cpu(), large(0) + large(1))


def test_members_that_hear_of_a_failure_at_different_times_take_one_route(ranks, tmp_path):
    ranks.run(retired_meanwhile, tmp_path)


def mismatched(folder):
    with doomed_world(folder) as rank, warnings.catch_warnings(action="ignore"):
        group = own_group([[0, 1, 2], [3]])
        if rank < 3:
            with pytest.raises(
                tpu_dist.CollectiveMismatchError, match=r"rank 2 +all_reduce sum f32\[3, 130\]"
            ):
                dist.all_reduce(large(rank)[: 3 if rank == 2 else None].to("tpu"), group=group)


def test_members_whose_sizes_choose_different_routes_are_a_mismatch(ranks, tmp_path):
    ranks.run(mismatched, tmp_path)


def killed_in_a_ring():
    def main(job, rank):
        from tpu_dist._core import virtual

        # The other slice's ranks make no such call, so it is a ring.
        group, x = dist.new_group([0, 1]), large(rank).to("tpu")
        if rank > 1:
            return None
        dist.all_reduce(x, group=group)
        assert tpu_dist.stats()["ring_calls"] == 1
        if rank == 1:
            virtual.stall_transfers()
            dist.all_reduce(x, group=group, async_op=True)
            # Its first block has come, so the ring is under way.
            job.fetch("sent")
            os.kill(os.getpid(), signal.SIGKILL)
        moved = counted("transferred_bytes")
        work, deadline = dist.all_reduce(x, group=group, async_op=True), time.monotonic() + 60
        while not moved():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        job.post("sent")
        with pytest.raises(tpu_dist.PeerLostError) as caught:
            work.wait()
        assert torch.equal((x + 1).cpu(), large(0) + large(1) + 1)
        return caught.value.ranks, str(caught.value)

    with Job(main, [0, 0, 1, 1], TPU_DIST_VOTE_GRACE="0.2") as job:
        ((ranks, text),) = job.results([0])
        assert ranks == [1] and re.search("all_reduce #2 .* rank 1 was killed", text), text


def test_a_member_that_is_killed_during_a_ring_is_named_and_the_tensor_is_kept(forkers):
    forkers["tpu"].run(killed_in_a_ring)


WIDTH, ROWS, BATCHES = 192, 96, 4
"""A weight and a microbatch are each over 64 KiB."""


def staged_tensors(sizes):
    from unittest import mock

    from tpu_dist import _operands

    return mock.patch.object(_operands, "count_staged", sizes.append)


def pipeline(schedule, inside):
    with (
        fresh_world(TPU_DIST_HANDSHAKE="compile", TPU_DIST_VOTE_GRACE="0.2"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch._dynamo.reset()
        mesh = tpu_dist.init_device_mesh("tpu", (2, 2), mesh_dim_names=("stage", "inner"))
        place, part = mesh.get_coordinate()
        count, generator = 2 if schedule == "Schedule1F1B" else 4, torch.Generator().manual_seed(1)
        torch.default_generator.manual_seed(0)
        alone = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
                for _ in range(count)
            )
        )
        own = {index: copy.deepcopy(alone[index]).to("tpu") for index in range(place, count, 2)}
        for module in own.values():
            if inside == "fsdp":
                fully_shard(module, mesh=mesh["inner"])
            else:
                parallelize_module(module, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
                module.compile()
        device, group = torch.empty(0, device="tpu").device, mesh.get_group("stage")
        stages = [
            pipelining.PipelineStage(module, index, count, device, group=group)
            for index, module in own.items()
        ]
        runner = getattr(pipelining, schedule)(
            stages if count > 2 else stages[0], BATCHES, nn.functional.mse_loss
        )
        sizes, staged, moved = [], counted("staged_bytes"), counted("transferred_bytes")
        for _ in range(2):
            whole = torch.randn(2, 2, BATCHES * ROWS, WIDTH, generator=generator)
            whole = whole if inside == "fsdp" else whole[:, :1]
            x, target = whole[:, part % whole.size(1)].contiguous().to("tpu")
            for module in (alone, *own.values()):
                module.zero_grad()
            with staged_tensors(sizes):
                runner.step(target=target) if place else runner.step(x)
            nn.functional.mse_loss(alone(whole[0]), whole[1]).backward()
            for index, module in own.items():
                for ours, wanted in zip(module.parameters(), alone[index].parameters(), strict=True):
                    torch.testing.assert_close(
                        ours.grad.full_tensor().cpu(), wanted.grad, rtol=1e-4, atol=1e-6
                    )
        assert moved() >= 2 * BATCHES * ROWS * WIDTH * 4
        return max(sizes, default=0), staged()


@pytest.mark.parametrize("inside", ["fsdp", "compiled tensor parallelism"])
@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_a_pipeline_equals_one_process_and_stages_no_large_tensor(ranks, schedule, inside):
    for largest, total in ranks.run(pipeline, schedule, inside):
        assert largest <= 64 << 10 and total < ROWS * WIDTH * 4
