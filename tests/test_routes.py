"""Siblings that are late, make calls of their own, or run other graphs: the job goes on, on the device."""

import contextlib
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from pool import fresh_world
from reference import values
from test_collectives import counted
from test_groups import own_group

PAIRS = [[0, 1], [2, 3]]


@contextlib.contextmanager
def pairs(**env):
    torch._dynamo.reset()
    with fresh_world(**env) as rank, warnings.catch_warnings(action="ignore"):
        yield rank, own_group(PAIRS)


def data(rank, *seed, size=4):
    return values(torch.float32, (size,), rank, *seed)


def pair_sum(rank, *seed, size=4):
    return sum(data(member, *seed, size=size) for member in PAIRS[rank // 2])


def checked_sum(rank, group, *seed, size=4):
    x = data(rank, *seed, size=size).to("tpu")
    dist.all_reduce(x, group=group)
    assert torch.equal(x.cpu(), pair_sum(rank, *seed, size=size))


def a_block(how, group):
    def block(x):
        return functional.all_reduce(functional.all_reduce(x * 2, "sum", group) + 1, "max", group) - 1

    if "region" in how:
        block = tpu_dist.spmd_safe(block)
    return block if how in ("eager", "region") else torch.compile(block, backend="tpu", fullgraph=True)


def disturbed_loop(how, disturbance):
    handshake = "compile" if how == "fused" else "off"
    with pairs(TPU_DIST_HANDSHAKE=handshake, TPU_DIST_VOTE_GRACE="2") as (rank, group):
        block, hosted = a_block(how, group), []
        for step in range(7):
            on_host = counted("host_calls")
            if step == 2 and rank >= 2 and disturbance == "pause":
                time.sleep(2.5)
            # These have the shape of the loop's own calls, and so could pair with them.
            for extra in range(2 * (step == 2 and rank >= 2 and disturbance == "calls")):
                checked_sum(rank, group, extra)
            checked_sum(rank, group, step)
            total = block(data(rank, step).to("tpu"))
            dist.all_reduce(total)
            assert torch.equal(total.cpu(), 4 * sum(data(other, step) for other in range(4)))
            hosted.append(on_host())
        return hosted


@pytest.mark.parametrize("disturbance", ["pause", "calls"])
@pytest.mark.parametrize("how", ["eager", "split", "fused", "region", "compiled region"])
def test_a_disturbed_loop_is_right_and_comes_back_to_the_device(ranks, how, disturbance):
    hosted = ranks.run(disturbed_loop, how, disturbance)
    assert any(steps[2] for steps in hosted) and not any(any(steps[-2:]) for steps in hosted), hosted


def loop_with_no_call_across():
    with pairs() as (rank, group):
        hosted = []
        for step in range(12):
            on_host = counted("host_calls")
            if step == 2 and rank < 2:
                checked_sum(rank, group, size=9)
            for size in (2, 3, 2, 5):
                checked_sum(rank, group, step, size=size)
            hosted.append(on_host())
        dist.monitored_barrier()
        return hosted


def test_siblings_with_no_call_across_them_fall_back_in_step(ranks):
    for hosted in ranks.run(loop_with_no_call_across):
        assert hosted[2] and not any(hosted[6:9]), hosted


def merely_late():
    with pairs() as (rank, group):
        staged = counted("staged_bytes")
        time.sleep(3 * (rank >= 2))
        checked_sum(rank, group)
        return staged()


def test_a_sibling_that_is_merely_late_is_waited_for(ranks):
    assert ranks.run(merely_late) == [0] * 4


def thread_on_some_ranks():
    with pairs(TPU_DIST_VOTE_GRACE="0.3") as (rank, group):
        everyone, x = dist.new_group(), data(rank).to("tpu")
        dist.all_reduce(x.clone(), group=everyone)
        if rank < 2:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(checked_sum, rank, group).result()
        dist.monitored_barrier()
        time.sleep(rank >= 2)
        dist.all_reduce(x, group=everyone)
        assert torch.equal(x.cpu(), pair_sum(0) + pair_sum(2))


def test_a_thread_of_some_ranks_changes_no_route_of_all(ranks):
    ranks.run(thread_on_some_ranks)


def held_up(how):
    # No wait here could outlast this grace within the pool's time.
    with pairs(timeout=2000, TPU_DIST_VOTE_GRACE="1000") as (rank, group):
        staged = counted("staged_bytes")
        if rank < 2:
            checked_sum(rank, group)
        {
            "a barrier": dist.barrier,
            "a call on the CPU": lambda: dist.all_reduce(torch.ones(1)),
            "a call on the world": lambda: dist.all_reduce(torch.ones(1).to("tpu")),
            "a receive": lambda: (dist.send if rank < 2 else dist.recv)(torch.ones(1), rank ^ 2),
            "another call": lambda: rank < 2 or checked_sum(rank, group, size=2),
            "an exit": lambda: None,
        }[how]()
        return staged()


@pytest.mark.parametrize(
    "how", ["a barrier", "a call on the CPU", "a call on the world", "a receive", "another call", "an exit"]
)
def test_a_lone_call_gives_way_on_evidence(ranks, how):
    assert ranks.run(held_up, how, timeout=60)[:2] == [32, 32]


def votes_of(how):
    with pairs() as (rank, group):
        if how == "lockstep":
            group = tpu_dist.init_device_mesh("tpu", (2, 2), lockstep=True).get_group(1)
        block, members = (
            a_block("split" if how == "split" else "eager", group),
            dist.get_process_group_ranks(group),
        )
        block(data(rank).to("tpu")).cpu()
        dist.barrier()
        votes, on_device = counted("votes_won"), counted("device_calls")
        for step in range(3):
            assert torch.equal(
                block(data(rank, step).to("tpu")).cpu(), 2 * sum(data(each, step) for each in members)
            )
        return votes(), on_device()


@pytest.mark.parametrize(("how", "votes"), [("eager", 6), ("split", 3), ("lockstep", 0)])
def test_a_graph_votes_once_and_a_lockstep_mesh_never(ranks, how, votes):
    assert ranks.run(votes_of, how) == [(votes, 6)] * 4


def compiled_stages(how):
    with pairs(timeout=60, TPU_DIST_HANDSHAKE="compile" if how == "fused" else "off") as (rank, group):
        block = a_block(how, group)
        # The stages meet once, as when a pipeline is full.
        block(data(rank).to("tpu")).cpu()
        for step in range(3):
            x = data(rank, step).to("tpu")
            if rank >= 2:
                dist.recv(x, rank - 2)
            x = block(x)
            if rank < 2:
                dist.send(x, rank + 2)
            assert torch.equal(x.cpu(), pair_sum(0, step) * (2 if rank < 2 else 8))


@pytest.mark.parametrize("how", ["split", "fused"])
def test_compiled_pipeline_stages_need_no_variable(ranks, how):
    ranks.run(compiled_stages, how)


def swap(rank, step, group=None, splits=None, **options):
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    output = torch.empty(8).to("tpu")
    work = dist.all_to_all_single(
        output, data(rank, step, size=8).to("tpu"), splits, splits, group, **options
    )
    wanted = torch.cat(
        [data(each, step, size=8).chunk(len(members))[members.index(rank)] for each in members]
    )
    return work, output, wanted


def even_swaps(on_mesh):
    with fresh_world(30, TPU_DIST_SUBGROUPS="vote" if on_mesh else "lockstep") as rank:
        group = tpu_dist.init_device_mesh("tpu", (2, 2), lockstep=True).get_group(1) if on_mesh else None
        store, parts = dist.distributed_c10d._get_default_store(), 2 if on_mesh else 4
        swap(rank, 0, group)[1].cpu()
        # The others start only once rank 0's call has returned.
        if rank:
            store.wait([f"swapped {on_mesh}"])
        ahead = swap(rank, 1, group, async_op=True)
        store.set(f"swapped {on_mesh}", "")
        for _, output, wanted in (
            ahead,
            swap(rank, 2, group, [8 // parts] * parts if dist.get_rank(group) % 2 else None),
        ):
            assert torch.equal(output.cpu(), wanted)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_promised_even_all_to_all_waits_for_nobody_and_meets_equal_split_sizes(ranks, on_mesh):
    ranks.run(even_swaps, on_mesh, timeout=60)


def unequal_beside_none():
    """Ranks 0 and 1 give and get two rows of everyone, as in the calls before. The other two do not."""
    rows = [[2, 2, 2, 2], [2, 2, 2, 2], [2, 2, 3, 0], [2, 2, 1, 5]]
    with fresh_world(30) as rank:
        for step in range(3):
            for _, output, wanted in (swap(rank, step), swap(rank, step)):
                assert torch.equal(output.cpu(), wanted)
            sent = [data(each, step, size=sum(rows[each])) for each in range(4)]
            parts = [sent[each].split(rows[each])[rank] for each in range(4)]
            output = torch.empty(sum(map(len, parts))).to("tpu")
            splits = ([len(part) for part in parts], rows[rank]) if rank > 1 else ()
            dist.all_to_all_single(output, sent[rank].to("tpu"), *splits)
            assert torch.equal(output.cpu(), torch.cat(parts))


def test_with_no_promise_an_all_to_all_without_splits_meets_unequal_ones(ranks):
    ranks.run(unequal_beside_none, timeout=60)
