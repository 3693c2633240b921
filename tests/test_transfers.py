"""Messages from device to device."""

import contextlib
import itertools
import re
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from pool import fresh_world, run_job
from reference import DTYPES, LAYOUTS, Placed, bits, values
from test_collectives import counted
from test_faults import doomed_world
from test_lost_ranks import JOBS, failed_job
from tpu_dist import CollectiveMismatchError, CollectiveTimeoutError

SHAPE = (130, 130)
"""Just over the 64 KiB that go through the host."""
BYTES = 4 * 130 * 130


def large(*seed, shape=SHAPE):
    return values(torch.float32, shape, *seed)


def room(shape=SHAPE):
    return torch.empty(shape, device="tpu")


def cores_own():
    rank, group = dist.get_rank(), dist.new_group(backend="tpu")
    x, y = large(rank).to("tpu") * 2, room()
    # Its receive returns before the data is there, and its send waits until the peer has posted one.
    receive = dist.irecv(y, (rank - 1) % 4, group, tag=rank)
    later = y + 1
    dist.send(x, (rank + 1) % 4, group, tag=(rank + 1) % 4)
    receive.wait()
    assert torch.equal(later.cpu(), large((rank - 1) % 4) * 2 + 1)
    dist.destroy_process_group(group)


def test_the_cores_own_send_and_recv_run_on_the_virtual_slice(ranks):
    ranks.run(cores_own)


def every_kind_of_tensor():
    with fresh_world(TPU_DIST_TRANSFERS="all") as rank:
        staged, store = counted("staged_bytes"), dist.distributed_c10d._get_default_store()
        dist.barrier()
        keys = store.num_keys()
        cases = [(dtype, (3, 2), "dense") for dtype in DTYPES] + [(torch.float32, (), "dense")]
        cases += [
            (dtype, (3, 2), layout) for dtype in (torch.bfloat16, torch.complex64) for layout in LAYOUTS
        ]
        for dtype, shape, layout in cases:
            given, wanted = (values(dtype, shape, each, any_bits=True) for each in (rank, rank ^ 1))
            source, target = Placed(given, layout, "tpu"), Placed(given, layout, "tpu")
            dist.send(source.tensor, rank ^ 1)
            dist.recv(target.tensor, rank ^ 1)
            target.check(wanted)
            source.check()
        grown = store.num_keys() - keys
        dist.barrier()
        return staged(), grown


def test_any_tensor_keeps_its_bits_and_leaves_nothing_in_the_store(ranks):
    assert ranks.run(every_kind_of_tensor) == [(0, 0)] * 4


def mixed_under_one_tag():
    """Each pair of ranks sends through both routes, and between both kinds of tensor."""
    rank, moved = dist.get_rank(), counted("transferred_bytes")
    places = [("tpu", "tpu"), ("cpu", "tpu"), ("tpu", "cpu"), ("tpu", "tpu"), ("tpu", "tpu")]
    shapes = [SHAPE, SHAPE, SHAPE, (3,), SHAPE]
    if rank % 2:
        for index, ((source, _), shape) in enumerate(zip(places, shapes, strict=True)):
            x = large(rank, index, shape=shape).to(source)
            work = dist.isend(x, rank - 1, tag=5)
            if source == "tpu":
                x += 1
            work.wait()
        dist.send(large(rank, 9).to("tpu"), rank - 1, tag=6)
        return moved()
    last = room((130 * 130,))
    assert dist.recv(last, tag=6) == rank + 1
    assert torch.equal(last.cpu(), large(rank + 1, 9).view(-1))
    for index, ((_, target), shape) in enumerate(zip(places, shapes, strict=True)):
        y = torch.empty(shape, device=target)
        dist.recv(y, rank + 1, tag=5)
        assert torch.equal(y.cpu(), large(rank + 1, index, shape=shape)), index
    return moved()


def test_messages_keep_their_order_and_their_values_across_routes(ranks):
    assert ranks.run(mixed_under_one_tag) == [0, 4 * BYTES] * 2


def all_send_first():
    rank, shape, staged = dist.get_rank(), (10 << 20,), counted("staged_bytes")
    ramp = torch.arange(shape[0], dtype=torch.int32).to("tpu")
    for index in range(3):
        dist.send(ramp + (10 * rank + index), (rank + 1) % 4)
    for index in range(3):
        y = torch.empty_like(ramp)
        dist.recv(y, (rank - 1) % 4)
        assert (y - ramp == 10 * ((rank - 1) % 4) + index).all().item()
    return staged()


def test_a_ring_of_ranks_may_all_send_more_than_there_is_room_for_first(ranks):
    assert ranks.run(all_send_first) == [0] * 4


def a_batch(**env):
    with fresh_world(**env) as rank:
        staged, peers = counted("staged_bytes"), [peer for peer in range(4) if peer != rank]
        outputs = {(peer, index): room() for peer in peers for index in range(6)}
        sends = [dist.P2POp(dist.isend, large(rank, *key).to("tpu"), key[0]) for key in outputs]
        receives = [dist.P2POp(dist.irecv, y, peer) for (peer, _), y in outputs.items()]
        for work in dist.batch_isend_irecv(sends + receives):
            work.wait()
        assert all(torch.equal(y.cpu(), large(peer, rank, index)) for (peer, index), y in outputs.items())
        return staged() // (2 * 6 * BYTES)


def through_the_host():
    return a_batch(TPU_DIST_TRANSFERS="host")


def test_only_other_slices_and_the_variable_send_a_batch_through_the_host(ranks, two_slices):
    assert ranks.run(a_batch) == [0] * 4
    assert two_slices.run(a_batch) == [2] * 4
    assert ranks.run(through_the_host) == [3] * 4


def beside_a_blocked_program():
    """Rank 0's program waits inside the core for a collective that rank 1 makes only after its receive."""
    rank, x = dist.get_rank(), torch.ones(1).to("tpu")
    dist.all_reduce(x)
    if rank == 0:
        sends = [dist.isend(large(index).to("tpu"), 1) for index in range(3)]
    elif rank == 1:
        time.sleep(0.3)
        for index in range(3):
            dist.recv(y := room(), 0)
            assert torch.equal(y.cpu(), large(index))
    dist.all_reduce(x)
    assert x.item() == 16
    assert rank != 0 or all(send.wait() for send in sends)


def into_an_open_region():
    rank, x = dist.get_rank(), torch.ones(4).to("tpu")
    sends = [dist.isend(large(index).to("tpu"), 1) for index in range(8 * (rank == 0))]
    three, summed = (
        dist.new_group([0, 1, 2]),
        [large(rank, index).to("tpu") for index in range(4 * (rank < 3))],
    )
    sends += [dist.all_reduce(each, group=three, async_op=True) for each in summed]
    for _ in range(10):
        with tpu_dist.spmd_safe():
            dist.all_reduce(x := x.tanh())
            time.sleep(0.01)
            x = x / 4
    for index in range(8 * (rank == 1)):
        dist.recv(y := room(), 0)
        assert torch.equal(y.cpu(), large(index))
    assert all(send.wait() for send in sends)
    for index, each in enumerate(summed):
        assert torch.equal(each.cpu(), sum(large(other, index) for other in range(3)))
    wanted = torch.ones(4)
    for _ in range(10):
        wanted = wanted.tanh()
    torch.testing.assert_close(x.cpu(), wanted)


def behind_an_uncomputed_send():
    rank, x, y = dist.get_rank(), large(dist.get_rank()).to("tpu"), large(9).to("tpu")
    dist.all_reduce(x.clone())
    if rank == 3:
        dist.recv(y := room(), 0)
    dist.all_reduce(x)
    if rank == 0:
        first = dist.isend(x, 1)
        time.sleep(0.2)
        dist.send(y, 3)
        first.wait()
    elif rank == 1:
        dist.recv(x, 0)
    assert torch.equal(x.cpu(), sum(map(large, range(4)))) and torch.equal(y.cpu(), large(9))


@pytest.mark.parametrize(
    "program", [beside_a_blocked_program, behind_an_uncomputed_send, into_an_open_region]
)
def test_a_transfer_needs_nothing_of_the_program(ranks, program):
    ranks.run(program)


def unusual_buffers():
    from torch_tpu._internal.dynamism import mark_dynamic

    rank, x = dist.get_rank(), large(dist.get_rank()).to("tpu")
    mark_dynamic(x, 0, 2, 200)
    with pytest.raises(ValueError, match="mark_dynamic has bounded"):
        dist.all_reduce(x * 2)
    three, rows = dist.new_group([0, 1, 2]), torch.empty(3 * 130, 130, device="tpu")
    if rank < 3:
        dist.all_gather(list(rows.chunk(3)), x * 2, three)
        assert torch.equal(rows.cpu(), 2 * torch.cat([large(each) for each in range(3)]))
    dist.send((x * 2).view(-1), rank ^ 1)
    dist.recv(y := room(), rank ^ 1)
    dist.all_reduce(y)
    assert torch.equal(bits(y), bits(2 * sum(map(large, range(4)))))
    for view in (lambda whole: whole[1:], lambda whole: whole.t()[1:]):
        dist.send(view(x * 2), rank ^ 1)
        dist.recv(y := torch.empty(129, 130, device="tpu"), rank ^ 1)
        assert torch.equal(y.cpu(), view(2 * large(rank ^ 1)))


def test_a_bounded_dynamic_tensor_is_sent_at_its_size_and_refused_by_a_collective(ranks):
    ranks.run(unusual_buffers)


def bounded_ring_in_a_region():
    from torch_tpu._internal.dynamism import mark_dynamic

    with fresh_world(timeout=30) as rank:
        three = dist.new_group([0, 1, 2])
        for region in (contextlib.nullcontext, tpu_dist.spmd_safe):
            if rank < 3:
                mark_dynamic(x := large(rank).to("tpu"), 0, 2, 200)
                rows = torch.empty(3 * 130, 130, device="tpu")
                with region():
                    dist.all_gather(list(rows.chunk(3)), x * 2, three)
                assert torch.equal(rows.cpu(), 2 * torch.cat([large(each) for each in range(3)]))
        dist.all_reduce(torch.ones(1))


def test_a_ring_in_a_region_takes_a_bounded_tensor_at_its_size(ranks):
    ranks.run(bounded_ring_in_a_region)


def mismatched(folder, dtype, shape):
    with doomed_world(folder) as rank:
        if rank == 0:
            dist.send(large(0).to("tpu"), 1)
        elif rank == 1:
            y = torch.zeros(shape, dtype=dtype).to("tpu")
            with pytest.raises(CollectiveMismatchError, match="rank 0 sent 16900 elements of f32"):
                dist.recv(y, 0)
            assert not y.cpu().any()


@pytest.mark.parametrize(("dtype", "shape"), [(torch.int32, SHAPE), (torch.float32, (131, 130))])
def test_a_receive_of_another_type_is_refused(ranks, tmp_path, dtype, shape):
    ranks.run(mismatched, tmp_path, dtype, shape)


def stalled(folder, in_a_ring):
    from tpu_dist._core import virtual

    with doomed_world(folder) as rank:
        group, x = dist.new_group([0, 1, 2], timedelta(seconds=60)), large(rank).to("tpu")
        if rank == 3:
            return "idle"
        dist.all_reduce(x.clone(), group=group)
        dist.set_timeout(timedelta(seconds=1.5), group)
        if rank == 0:
            virtual.stall_transfers()
        try:
            with pytest.raises(CollectiveTimeoutError) as caught:
                if in_a_ring:
                    dist.all_reduce(x, group=group)
                else:
                    dist.send(x, 1, group) if rank == 0 else dist.recv(x, rank - 1, group)
        finally:
            virtual.release_launch()
        # The device is as usable as before.
        assert torch.equal((x + 1).cpu(), large(rank) + 1)
        return str(caught.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("in_a_ring", "call"),
    [(False, r"(send|recv) f32\[130, 130\] \w+ rank"), (True, "rank . in all_reduce #2")],
)
def test_a_stalled_transfer_times_out_by_name(ranks, tmp_path, in_a_ring, call):
    for message in ranks.run(stalled, tmp_path, in_a_ring)[:3]:
        assert re.search(f"{call}.* timed out after 1.5s", message), message


def test_a_sender_that_is_killed_during_a_transfer_is_named():
    output = failed_job("killed_in_a_transfer")
    assert re.search(r"PeerLostError: recv f32\[100000\] from rank 0 .* rank 0 was killed", output), output


def made_before_the_send(folder):
    from tpu_dist._core import transfers

    def receive(*args):
        made = cores(*args)
        (folder / f"{rank}-{next(buffers)}").touch()
        return made

    with fresh_world() as rank:
        cores, buffers = transfers.Transfers.receive, itertools.count()
        with mock.patch.object(transfers.Transfers, "receive", receive):
            for step in range(4):
                if rank % 2:
                    dist.recv(x := room(), rank - 1)
                    assert torch.equal(x.cpu(), large(rank - 1, step))
                    continue
                # The first message shows the receiver what to expect.
                while step and not (folder / f"{rank + 1}-{step}").exists():
                    time.sleep(0.01)
                dist.send(large(rank, step).to("tpu"), rank + 1)
            # Nobody waits for this one.
            dist.irecv(room(), rank ^ 1)
            time.sleep(0.3)
        return next(buffers)


def test_a_receive_that_waits_has_its_buffer_before_the_send(ranks, tmp_path):
    assert ranks.run(made_before_the_send, tmp_path, timeout=60) == [0, 4] * 2


def test_an_early_buffer_that_goes_unused_is_the_last_and_is_filled_at_the_exit():
    code, output = run_job("--virtual", "v5p:1x2x1", JOBS, "early_buffer_goes_unused")
    assert code == 0 and "stuck" not in output, output
    assert [output.count(f"rank {rank} has filled a buffer") for rank in range(2)] == [2, 1], output


def test_messages_that_nobody_receives_do_not_spoil_the_exit():
    code, output = run_job("--virtual", "v5p:1x2x1", JOBS, "never_received")
    assert code == 0 and "stuck" not in output, output
