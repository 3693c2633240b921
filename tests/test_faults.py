"""Ranks that disagree, stall or leave, in a pool that survives it. `test_lost_ranks` has the rest."""

import contextlib
import json
import os
import re
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import tpu_dist
from pool import BIN, fresh_world
from reference import values
from torch.nn.parallel import DistributedDataParallel
from tpu_dist import CollectiveMismatchError, CollectiveTimeoutError, PeerLostError


@contextlib.contextmanager
def doomed_world(folder, timeout=60, **env):
    """Its ranks leave together, so that none mistakes another's exit for the fault under test."""
    with fresh_world(timeout, TPU_DIST_FLIGHT_DIR=str(folder), **env) as rank:
        store = dist.distributed_c10d._get_default_store()
        yield rank
        store.set(f"{folder}/{rank}", "")
        store.wait([f"{folder}/{other}" for other in range(4)], timedelta(seconds=60))


def odd_call(kind, odd, x):
    """Makes a call that differs in `kind` on the odd rank, and gives the tensor that it would write."""
    output = x.new_zeros(4 * x.numel())
    calls = {
        "operation": lambda: dist.all_gather_single(output, x) if odd else dist.all_reduce(x),
        "dtype": lambda: dist.all_reduce(x.int() if odd else x),
        "shape": lambda: dist.all_reduce(x.view(4, 3) if odd else x),
        "scalar": lambda: (
            dist.all_gather_single(output[:4], x[0, 0]) if odd else dist.all_gather_single(output, x)
        ),
        "op": lambda: dist.all_reduce(x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "root": lambda: dist.broadcast(x, 1 if odd else 0),
        "splits": lambda: dist.all_to_all_single(
            output[:12], x.view(-1), [3] * 4, [4, 2, 3, 3] if odd else [3] * 4
        ),
        "place": lambda: dist.all_reduce(x.cpu() if odd else x.to("tpu")),
    }
    with pytest.raises(CollectiveMismatchError) as caught:
        calls[kind]()
    assert not output.cpu().any()
    return str(caught.value)


def mismatch(folder, device, kind):
    with doomed_world(folder) as rank:
        dist.all_reduce(torch.ones(1, device=device))
        x = values(torch.float32, (3, 4), rank).to(device)
        message = odd_call(kind, rank == 2, x)
        assert torch.equal(x.cpu(), values(torch.float32, (3, 4), rank))
        with pytest.raises(CollectiveMismatchError) as again:
            dist.barrier()
        assert str(again.value) == message
        return message


@pytest.mark.parametrize(
    ("kind", "usual", "odd"),
    [
        ("operation", "all_reduce sum f32[3, 4]", "all_gather f32[3, 4]"),
        ("dtype", "f32[3, 4]", "i32[3, 4]"),
        ("shape", "f32[3, 4]", "f32[4, 3]"),
        ("scalar", "all_gather f32[3, 4]", "all_gather f32[]"),
        ("op", "all_reduce sum", "all_reduce max"),
        ("root", "root 0", "root 1"),
        ("splits", "f32[12] split [3, 3, 3, 3]", "f32[12] split [4, 2, 3, 3]"),
        ("place", "on tpu", "f32[3, 4]  "),
    ],
)
def test_a_mismatch_shows_both_sides_before_anything_is_written(ranks, tmp_path, device, kind, usual, odd):
    for message in ranks.run(mismatch, tmp_path, device, kind):
        head, most, one = message.split("\n")
        assert re.fullmatch(r'\w+ #2 on group "default_pg" \(ranks 0-3\) does not match', head)
        assert re.fullmatch(rf"  ranks 0,1,3  .*{re.escape(usual)}.*test_faults\.py:\d+", most)
        assert re.fullmatch(rf"  rank 2       .*{re.escape(odd)}.*test_faults\.py:\d+", one)


def test_a_mismatch_across_slices(two_slices, tmp_path):
    assert all(
        "rank 2       all_reduce max" in message
        for message in two_slices.run(mismatch, tmp_path, "cpu", "op")
    )


def known_signatures_under_dispatch(folder):
    with doomed_world(folder, TPU_DIST_HANDSHAKE="dispatch") as rank:
        x = torch.ones(3, 4).to("tpu")
        dist.all_reduce(x)
        dist.all_reduce(x, dist.ReduceOp.MAX)
        assert "rank 2       all_reduce max" in odd_call("op", rank == 2, x)
        assert x.cpu().eq(4).all()


def test_dispatch_checks_known_signatures_before_they_run(ranks, tmp_path):
    ranks.run(known_signatures_under_dispatch, tmp_path)


def crossed_groups(folder, device, members):
    with doomed_world(folder) as rank:
        groups = [dist.new_group(members, group_desc=name) for name in ("first", "second")]
        if rank in members:
            with pytest.raises(CollectiveMismatchError) as caught:
                dist.all_reduce(torch.ones(2, device=device), group=groups[rank == 1])
            return str(caught.value)


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [1, 3]])
def test_groups_called_in_different_orders(ranks, tmp_path, device, members):
    messages = ranks.run(crossed_groups, tmp_path, device, members)
    assert all('"first"' in messages[rank] and '"second"' in messages[rank] for rank in members)


def crossed_groups_beside_a_helper(folder):
    caller = threading.Thread(target=dist.all_reduce, args=[torch.ones(1)])
    caller.start()
    caller.join()
    # Once the system has cleared the thread away, it gives the next one the same identifier.
    while Path(f"/proc/self/task/{caller.native_id}").exists():
        time.sleep(0.01)
    is_over = threading.Event()
    threading.Thread(target=is_over.wait, daemon=True).start()
    try:
        return crossed_groups(folder, "cpu", [0, 1, 2, 3])
    finally:
        is_over.set()


def test_a_thread_that_has_ended_does_not_hide_a_deadlock(ranks, tmp_path):
    for message in ranks.run(crossed_groups_beside_a_helper, tmp_path):
        assert "called their groups in different orders" in message


def extended_once(folder, device, call):
    """Rank 1 is late by more than the timeout, and then never comes."""
    with doomed_world(folder) as rank:
        x = torch.full((2,), rank + 1.0, device=device)

        def step():
            if call == "all_reduce":
                dist.all_reduce(x)
            elif rank < 2:
                (dist.send if rank == 1 else dist.recv)(x, 1 - rank)
            # It waits for the device.
            return x.tolist()

        step()
        dist.barrier()
        dist.set_timeout(timedelta(seconds=1))
        # As after a hit in torch.compile's cache, on the ranks that have one.
        if rank != 1:
            dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=60))
        time.sleep(1.5 * (rank == 1))
        values = step()
        if rank == 0:
            # The end of a launch is noticed in the background.
            time.sleep(0.5 * (device == "tpu"))
            with pytest.raises(CollectiveTimeoutError, match=r"(timeout is|after) 1s"):
                dist.barrier()
        return values


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_an_ephemeral_timeout_lasts_until_the_next_call_has_finished(ranks, tmp_path, device, call):
    values = ranks.run(extended_once, tmp_path, device, call)
    assert values[:2] == [[40.0 if call == "all_reduce" else 2.0] * 2] * 2


def skipped_call(folder, device, how):
    with doomed_world(folder, timeout=2 if how == "group" else 60) as rank:
        x, options = torch.ones(2, device=device), dist.AllreduceOptions()
        dist.set_timeout(timedelta(seconds=60))
        dist.broadcast(x, 0)
        dist.set_timeout(timedelta(seconds=2 if how == "group" else 60))
        options.timeout = timedelta(seconds=2)
        calls = {
            "group": lambda: dist.all_reduce(x),
            "call": lambda: dist.group.WORLD.allreduce([x], options).wait(),
            "wait": lambda: dist.all_reduce(x, async_op=True).wait(timedelta(seconds=2)),
            "monitored": lambda: dist.monitored_barrier(timeout=timedelta(seconds=2)),
        }
        if rank != 1:
            start = time.monotonic()
            with pytest.raises(CollectiveTimeoutError) as caught:
                calls[how]()
            return time.monotonic() - start, str(caught.value)


@pytest.mark.parametrize(
    ("device", "how"),
    [
        ("cpu", "group"),
        ("tpu", "group"),
        ("cpu", "call"),
        ("tpu", "call"),
        ("cpu", "wait"),
        ("tpu", "monitored"),
    ],
)
def test_a_rank_that_skips_a_call_is_named_in_time(ranks, tmp_path, device, how):
    results = [result for result in ranks.run(skipped_call, tmp_path, device, how) if result]
    assert 1.9 < max(waited for waited, _ in results) < 10
    for _, message in results:
        # A monitored barrier is on the host, and calls on the device are numbered apart.
        assert re.search(
            rf"#{1 if how == 'monitored' else 2} on group .* rank 1 never arrived\n"
            r"  rank 1  last called #1 broadcast .*faults\.py",
            message,
        )


def test_a_timeout_across_slices_names_the_rank_and_not_its_relay(two_slices, tmp_path):
    results = two_slices.run(skipped_call, tmp_path, "cpu", "group")
    assert all(": rank 1 never arrived" in results[rank][1] for rank in (0, 2, 3))


def fields_of(folder, device, fault):
    with doomed_world(folder) as rank:
        group = dist.new_group(group_desc="dp")
        dist.all_reduce(torch.ones(1, device=device), group=group)
        dist.set_timeout(timedelta(seconds=2), group)
        if rank != 2 or fault == "mismatch":
            with pytest.raises(dist.DistBackendError) as caught:
                dist.all_reduce(torch.ones(2 + (rank == 2), device=device), group=group)
            return caught.value


@pytest.mark.parametrize(
    ("fault", "kind"), [("mismatch", CollectiveMismatchError), ("skip", CollectiveTimeoutError)]
)
def test_an_error_has_its_ranks_group_and_call_as_fields(ranks, tmp_path, device, fault, kind):
    for error in filter(None, ranks.run(fields_of, tmp_path, device, fault)):
        assert (type(error), error.ranks, error.group) == (kind, (2,), "dp")
        assert (error.call, error.sequence_number) == ("all_reduce", 2)


def slow_rank(folder, device):
    with doomed_world(folder, timeout=6) as rank:
        time.sleep(2.5 * (rank == 3))
        x, cpu = torch.tensor([rank + 1.0]).to(device), time.process_time()
        dist.all_reduce(x)
        assert x.item() == 10
        tpu_dist.save_flight_record()
        return time.process_time() - cpu


def report(folder):
    return subprocess.run([BIN / "tpu-dist", "report", folder], capture_output=True, text=True, timeout=60)


def test_a_slow_rank_is_no_fault_and_the_report_names_it(ranks, tmp_path, device):
    assert max(ranks.run(slow_rank, tmp_path, device)) < 1.25, "a waiting rank must sleep, not spin"
    assert re.search(r"Slowest: rank 3 came last.*The recorded calls agree", report(tmp_path).stdout, re.S)


def late_for_many_calls(folder):
    start = time.time()
    with doomed_world(folder) as rank:
        x = torch.ones(1)
        dist.all_reduce(x)
        time.sleep(1.5 * (rank == 3))
        for work in [dist.all_reduce(x, async_op=True) for _ in range(100)]:
            work.wait()
        tpu_dist.save_flight_record()
        return time.time() - start


def test_the_report_counts_one_delay_once_however_many_calls_it_held_up(ranks, tmp_path):
    whole = max(ranks.run(late_for_many_calls, tmp_path))
    found = re.search(r"Slowest: rank 3 .* held the others up for ([\d.]+) s", report(tmp_path).stdout)
    assert 0 < float(found[1]) <= whole


def unmatched_receive(folder, device, sent):
    with doomed_world(folder) as rank:
        dist.set_timeout(timedelta(seconds=2))
        if rank == 0 and sent:
            dist.send(torch.ones(5, device=device), 3, tag=7)
        if rank == 3:
            received = torch.zeros(4, device=device)
            with pytest.raises(CollectiveMismatchError if sent else CollectiveTimeoutError) as caught:
                dist.recv(received, 0, tag=7)
            assert not received.cpu().any()
            return str(caught.value)


def test_a_receive_names_its_peer_and_tag(ranks, tmp_path, device):
    assert re.search(
        r"recv f32\[4\] from rank 0 with tag 7 .* timed out",
        ranks.run(unmatched_receive, tmp_path / "a", device, False)[3],
    )
    assert "rank 0 sent 5 elements of f32" in ranks.run(unmatched_receive, tmp_path / "b", device, True)[3]


def leaves(folder, device, how):
    with doomed_world(folder) as rank:
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group)
        start = time.monotonic()
        if rank == 2:
            time.sleep(0.3)
            (dist.distributed_c10d._abort_process_group if how == "abort" else dist.destroy_process_group)(
                group
            )
        else:
            with pytest.raises(PeerLostError, match="rank 2"):
                dist.all_reduce(torch.ones(2, device=device), group=group)
            dist.destroy_process_group(group)
        assert time.monotonic() - start < 10
        x = torch.tensor([rank + 1.0]).to(device)
        dist.all_reduce(x, group=dist.new_group())
        assert x.item() == 10


@pytest.mark.parametrize(("device", "how"), [("cpu", "abort"), ("cpu", "destroy"), ("tpu", "abort")])
def test_a_new_group_works_after_a_rank_leaves_one(ranks, tmp_path, device, how):
    ranks.run(leaves, tmp_path, device, how)


def abort_from_a_thread(folder):
    with doomed_world(folder) as rank:
        group = dist.new_group()
        if rank == 0:
            pending = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            threading.Timer(0.3, group.abort).start()
            for call in (lambda: dist.all_reduce(torch.ones(1), group=group), pending.wait):
                with pytest.raises(dist.DistBackendError, match="aborted"):
                    call()


def test_abort_ends_the_waits_of_other_threads(ranks, tmp_path):
    ranks.run(abort_from_a_thread, tmp_path)


def through_wrappers(folder, device, wrapper):
    from torch.distributed.fsdp import fully_shard

    with doomed_world(folder) as rank:
        model, x = torch.nn.Linear(4, 4).to(device), torch.ones(2, 4).to(device)
        if wrapper == "fsdp":
            fully_shard(model, mesh=dist.device_mesh.init_device_mesh(device, (4,)))
        model = DistributedDataParallel(model) if wrapper == "ddp" else model
        loss = model(x).sum()
        with pytest.raises(RuntimeError, match="does not match"):
            if rank == 1:
                dist.broadcast(x, 0)
            elif wrapper == "future":
                dist.all_reduce(x, async_op=True).get_future().wait()
            else:
                loss.backward()


@pytest.mark.parametrize("wrapper", ["future", "ddp", "fsdp"])
def test_errors_reach_the_user_through_wrappers(ranks, tmp_path, device, wrapper):
    ranks.run(through_wrappers, tmp_path, device, wrapper)


class CallsInWorker(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(dist.DistBackendError, match="forked child"):
            dist.all_reduce(torch.ones(1))
        return float(index)


def forked_loaders(device):
    dist.all_reduce(torch.ones(1))
    for index, batch in enumerate(torch.utils.data.DataLoader(CallsInWorker(), num_workers=2)):
        total = (batch.float() + dist.get_rank()).to(device)
        dist.all_reduce(total)
        assert total.item() == 4 * index + 6


def test_forked_data_loaders_leave_the_group_alone(ranks, device):
    ranks.run(forked_loaders, device)


def test_the_report_finds_the_divergence_in_damaged_records(ranks, tmp_path):
    ranks.run(mismatch, tmp_path, "cpu", "op")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"rank-{rank}.json" for rank in range(4)]
    (tmp_path / "rank-0.json").unlink()
    (tmp_path / "rank-1.json").write_bytes((tmp_path / "rank-1.json").read_bytes()[:-30])
    (tmp_path / "rank-3.json").write_text(json.dumps({"format": 99}))
    text = report(tmp_path).stdout
    assert re.search(
        r"diverged at call #2 .*\n  rank 1  all_reduce sum .*\n  rank 2  all_reduce max .*faults\.py:\d+",
        text,
    )
    assert (
        "rank-1.json is cut short" in text and "has format 99" in text and "No record from ranks 0,3" in text
    )
    empty = report(tmp_path / "nothing")
    assert empty.returncode == 2 and "cannot read" in empty.stderr


def test_the_report_does_not_say_that_calls_agree_if_they_are_cut_off(ranks, tmp_path):
    ranks.run(mismatch, tmp_path, "cpu", "op")
    (tmp_path / "rank-2.json").write_text((tmp_path / "rank-2.json").read_text().splitlines()[0])
    text = report(tmp_path).stdout
    assert "The calls of rank 2 are all cut off" in text and "calls agree" not in text


def site_of_a_gradient(folder):
    with doomed_world(folder):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to("tpu"))
        model(torch.ones(2, 4).to("tpu")).sum().backward()
        return json.loads(tpu_dist.save_flight_record().read_text().splitlines()[1])


def test_a_call_on_the_autograd_thread_shows_the_users_line(ranks, tmp_path):
    for call in ranks.run(site_of_a_gradient, tmp_path):
        assert call["call"].startswith("all_reduce") and call["site"].startswith("test_faults.py:")


def test_a_record_of_format_1_opens():
    assert (
        "rank 1 never made #2 all_reduce" in report(Path(__file__).parent / "data" / "flight-format-1").stdout
    )


def footprint(device, calls):
    process, x = psutil.Process(), torch.zeros(2, device=device)
    # Two ranks are quicker than four on two cores. The device needs them all.
    members = range(2 if device == "cpu" else 4)
    busy = dist.new_group(members) if device == "cpu" else None

    def churn(count):
        for index in range(count if dist.get_rank() in members else 0):
            dist.all_reduce(x, group=busy, async_op=index % 100 == 0)
            if index % 500 == 0:
                x.cpu()  # Or the core's queue of launches is what grows.
        dist.monitored_barrier(timeout=timedelta(seconds=280))
        dist.all_reduce(x)
        for _ in range(20):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
            dist.destroy_process_group(group)
        x.cpu(), dist.barrier(), time.sleep(0.5)
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    return churn(5000), churn(calls)


@pytest.mark.parametrize(
    ("device", "calls", "most_mib"),
    [("cpu", 100_000, 1), pytest.param("cpu", 1_000_000, 8, marks=pytest.mark.long), ("tpu", 20_000, 8)],
)
def test_memory_threads_and_descriptors_stay_flat(ranks, device, calls, most_mib):
    for before, after in ranks.run(footprint, device, calls):
        assert after[0] - before[0] < most_mib << 20 and after[1] <= before[1] and after[2] <= before[2]


def shared_maps():
    dist.all_reduce(torch.ones(1 << 24))
    return [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line]


def shared_memory_modes():
    return {os.stat(f"/proc/self/map_files/{fields[0]}").st_mode & 0o777 for fields in shared_maps()}


def test_shared_memory_is_private(ranks):
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("only root can see the mode of a mapped file that has no name")
    assert ranks.run(shared_memory_modes) == [{0o600}] * 4


def shared_memory():
    maps = shared_maps()
    return (
        max(int(end, 16) - int(start, 16) for start, end in (fields[0].split("-") for fields in maps)),
        {fields[-1] for fields in maps},
    )


def test_shared_memory_is_bounded_and_nameless(ranks):
    assert ranks.run(shared_memory) == [(4 * (516 << 10), {"(deleted)"})] * 4
