"""Futures' callbacks keep the order that they have with NCCL, and no wait leaves an old value to be read."""

import gc
import itertools
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from pool import fresh_world
from test_order import data, total
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.nn.parallel import DistributedDataParallel

TRIO = [0, 1, 2]
"""A group with no siblings, whose asynchronous calls end after they have returned."""
STEPS, WIDTH, EXACT_STEPS = 5, 24, 2
_keys = itertools.count()


def hold_back(rank):
    """Has that rank wait here until each of the trio's others has called the function that this returns."""
    store, key = dist.distributed_c10d._get_default_store(), f"test_futures/{next(_keys)}"
    if dist.get_rank() == rank:
        store.wait([f"{key}/{other}" for other in TRIO if other != rank])
    return lambda: store.set(f"{key}/{dist.get_rank()}", "")


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def loss_of(model, rank, step, device="cpu"):
    x = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank)).to(device)
    return (model(x) - x).square().mean()


def trains_with_power_sgd(device, members):
    """Gives the first Q of each matrix, which is random, and the parameters at the end."""
    with fresh_world(30) as rank:
        group = dist.new_group(members)
        if rank not in members:
            return None
        model = DistributedDataParallel(layers().to(device), process_group=group, bucket_cap_mb=0.002)
        state = power.PowerSGDState(group, start_powerSGD_iter=EXACT_STEPS)
        names, buckets = {each: name for name, each in model.module.named_parameters()}, []

        def hook(state, bucket):
            buckets.append([names[each] for each in bucket.parameters()])
            # One rank's futures are complete when it gets them, and the others' are not.
            time.sleep(0.02 * (rank == members[len(buckets) % len(members)]))
            return power.powerSGD_hook(state, bucket)

        model.register_comm_hook(state, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in range(STEPS):
            buckets.clear()
            optimizer.zero_grad()
            loss_of(model, rank, step, device).backward()
            optimizer.step()
        return buckets, [each.detach().cpu().tolist() for each in model.parameters()]


def power_sgd_in_one_process(members, buckets):
    """Rank-1 compression with error feedback and a warm start. It is linear, so the mean gradient will do."""
    model, seeds = layers(), power.PowerSGDState(None).rng
    parameters, errors, qs = dict(model.named_parameters()), {}, {}
    for bucket in buckets:
        generator = torch.Generator().manual_seed(int(seeds.randint(1_000_000_000)))
        qs |= {name: torch.randn(WIDTH, 1, generator=generator) for name in bucket if "weight" in name}
    for step in range(STEPS):
        model.zero_grad()
        (sum(loss_of(model, rank, step) for rank in members) / len(members)).backward()
        for name, parameter in parameters.items():
            gradient = parameter.grad
            if name in qs and step >= EXACT_STEPS:
                exact = gradient + errors.get(name, 0)
                p = nn.functional.normalize(exact @ qs[name], dim=0)
                qs[name] = exact.T @ p
                gradient = p @ qs[name].T
                errors[name] = exact - gradient
            parameter.data -= 0.5 * gradient
    return [each.detach() for each in parameters.values()]


@pytest.mark.parametrize("members", [[0, 1, 2, 3], TRIO], ids=["world", "trio"])
def test_power_sgd_with_several_buckets_equals_one_process(ranks, device, members):
    for buckets, trained in ranks.run(trains_with_power_sgd, device, members)[: len(members)]:
        assert len(buckets) > 2
        wanted = power_sgd_in_one_process(members, buckets)
        torch.testing.assert_close(list(map(torch.tensor, trained)), wanted, rtol=1e-3, atol=1e-5)


def calls_from_callbacks(device, how):
    """Each call has a size of its own, so any other order is a mismatch. Rank 2 comes after the others."""
    with fresh_world(20) as rank:
        group, other = dist.new_group(TRIO), dist.new_group(TRIO)
        release = hold_back(2)
        if rank == 3:
            return
        xs, works = [data(rank, size, shape=(size,)).to(device) for size in range(1, 6)], []
        later = other if how == "another group" else group

        def call(index, group=later):
            works.append(dist.all_reduce(xs[index], group=group, async_op=True))
            return works[-1]

        work = call(0, group)
        if rank == 2:
            work.wait()
        future = work.get_future()
        if how == "collect_all":
            future = torch.futures.collect_all([future])
        if how == "add_done_callback":
            future.add_done_callback(lambda _: call(1))
        elif how == "nested":
            future = future.then(lambda _: call(0).get_future().then(lambda _: call(1) and 0).wait())
        else:
            future = future.then(lambda _: call(1) and 0)
        if how == "another thread":
            with ThreadPoolExecutor(1) as thread:
                thread.submit(call, 2).result()
        else:
            call(2)
        last = future.then(lambda _: call(3) and 0)
        release()
        dist.all_reduce(xs[4], group=later)
        assert last.wait() == 0 and all(work.wait() for work in works)
        for size, x in enumerate(xs, 1):
            twice = 3 if how == "nested" and size == 1 else 1
            assert torch.equal(x.cpu(), twice * total(size, members=TRIO, shape=(size,))), size


@pytest.mark.parametrize("how", ["then", "add_done_callback", "collect_all", "nested", "another thread"])
def test_a_callbacks_calls_come_where_it_was_added_and_nobody_waits_for_it(ranks, device, how):
    ranks.run(calls_from_callbacks, device, how, timeout=60)


def test_on_the_device_that_holds_across_groups(ranks):
    ranks.run(calls_from_callbacks, "tpu", "another group", timeout=60)


def passes_a_callback():
    """Rank 1 makes its part of the pair's calls only after a call on another group, and a message."""
    with fresh_world(20) as rank:
        pair, other = dist.new_group([0, 1]), dist.new_group([0, 1])
        if rank > 1:
            return
        x, y, flat = data(rank), data(rank, 1), data(rank, 2, shape=(10,))
        dist.all_reduce(torch.ones(5), group=pair)
        if rank == 1:
            dist.all_reduce(y, group=other)
            dist.recv(flat[5:], 0, pair)
        dist.all_reduce(x, group=pair, async_op=True).get_future().then(lambda _: 0)
        work = dist.all_reduce(flat[:5], group=pair, async_op=True)
        if rank == 0:
            dist.all_reduce(y, group=other)
            dist.send(flat[5:], 1, pair)
        work.wait()
        assert torch.equal(x, total(members=[0, 1])) and torch.equal(y, total(1, members=[0, 1]))
        assert torch.equal(flat[:5], total(2, members=[0, 1], shape=(10,))[:5])
        assert torch.equal(flat[5:], data(0, 2, shape=(10,))[5:])


def test_a_callback_holds_back_no_other_group_on_the_cpu_and_no_message_of_other_memory(ranks):
    ranks.run(passes_a_callback, timeout=60)


def waits_for_a_stuck_callback():
    with fresh_world(20) as rank:
        pair, release, lock = dist.new_group([0, 1]), hold_back(1), threading.Lock()
        if rank < 2:
            with lock:
                future = dist.all_reduce(data(rank), group=pair, async_op=True).get_future()
                if rank == 0:
                    dist.set_timeout(timedelta(seconds=2), pair)
                    future.then(lambda _: lock.acquire())
                    release()
                    with pytest.raises(tpu_dist.CollectiveTimeoutError, match=r"callback .* at test_futures"):
                        dist.all_reduce(data(rank), group=pair)
        elif rank == 2:
            release()


def test_a_call_behind_a_callback_that_never_returns_times_out(ranks):
    ranks.run(waits_for_a_stuck_callback, timeout=60)


def others_work():
    class Theirs(dist.Work):
        pass

    with pytest.raises(RuntimeError, match="getFuture not implemented"):
        Theirs().get_future()


def test_another_backends_work_keeps_torchs_error(ranks):
    ranks.run(others_work)


def behind_a_callback():
    with fresh_world(20) as rank:
        group, release = dist.new_group(TRIO), hold_back(2)
        if rank == 3:
            return
        x, y, weight = data(rank), data(rank, 1), torch.ones(5, requires_grad=True)
        future = dist.all_reduce(x, group=group, async_op=True).get_future()
        with torch.no_grad():
            future.then(lambda _: weight.add_(x))
        failed = future.then(lambda _: 1 / 0)
        work = dist.all_reduce(y, group=group, async_op=True)
        assert rank == 2 or not work.is_completed()
        release()
        if rank == 0:
            dist.send(y, 1, group)
        if rank == 1:
            dist.recv(received := torch.empty(5), 0, group)
            assert torch.equal(received, total(1, members=TRIO))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            failed.wait()
    assert torch.equal(y, total(1, members=TRIO)) and torch.equal(weight, 1 + total(members=TRIO))


def test_a_call_behind_a_callback_comes_before_its_messages_and_its_groups_end(ranks):
    ranks.run(behind_a_callback, timeout=60)


def differs_behind_a_callback(folder):
    with fresh_world(20, TPU_DIST_FLIGHT_DIR=str(folder)) as rank:
        group, release = dist.new_group(TRIO), hold_back(2)
        if rank < 3:
            dist.all_reduce(data(rank), group=group, async_op=True).get_future().then(lambda _: 0)
            work = dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True)
            release()
            with pytest.raises(tpu_dist.CollectiveMismatchError) as caught:
                work.wait()
            return str(caught.value)


def test_a_call_behind_a_callback_keeps_its_error_and_its_line(ranks, tmp_path):
    line = differs_behind_a_callback.__code__.co_firstlineno + 5
    for message in ranks.run(differs_behind_a_callback, tmp_path, timeout=60)[:3]:
        assert message.count(f"test_futures.py:{line}") == 3, message


def polls(is_done):
    while not is_done():
        time.sleep(0.005)


def in_a_callback(work, read):
    seen, ran = [], threading.Event()
    work.get_future().add_done_callback(lambda _: (seen.append(read()), ran.set()))
    ran.wait()
    return seen[0]


WAITS = {
    "wait": lambda work, group: work.wait(),
    "synchronize": lambda work, group: work.synchronize(),
    "result": lambda work, group: work.result(),
    "is_completed": lambda work, group: polls(work.is_completed),
    "future.wait": lambda work, group: work.get_future().wait(),
    "future.done": lambda work, group: polls(work.get_future().done),
    "wait_all": lambda work, group: torch.futures.wait_all([work.get_future()]),
    "barrier": lambda work, group: dist.barrier(group),
    "asynchronous barrier": lambda work, group: dist.barrier(group, async_op=True).wait(),
    "the device": lambda work, group: torch.accelerator.synchronize(),
    "callback": None,
}
AFTER_A_COLLECTIVE = {
    "a later call": lambda work, group: dist.all_reduce(torch.ones(1).to("tpu"), group=group),
    "a later work": lambda work, group: dist.all_reduce(
        torch.ones(1).to("tpu"), group=group, async_op=True
    ).wait(),
}


def reads_a_view(call, size):
    """Gives the waits after which the view held another value. Its result comes from a rank that is late."""
    rank, group, stale = dist.get_rank(), dist.new_group(TRIO), []
    waits = WAITS | AFTER_A_COLLECTIVE if call == "all_reduce" else WAITS
    for step, (name, elsewhere) in enumerate(itertools.product(waits, (False, True)) if rank < 3 else ()):
        own = data(rank, step, shape=(size + 3,))
        base, wanted = own.to("tpu"), own.clone()
        time.sleep(0.03 * (rank == 2))
        if call == "all_reduce":
            work = dist.all_reduce(base[:size], group=group, async_op=True)
            wanted[:size] = total(step, members=TRIO, shape=(size + 3,))[:size]
        else:
            dist.send(own[:size].to("tpu"), (rank + 1) % 3, group)
            work = dist.irecv(base[:size], (rank - 1) % 3, group)
            wanted[:size] = data((rank - 1) % 3, step, shape=(size + 3,))[:size]

        def read(name=name, work=work, base=base):
            if name == "callback":
                return in_a_callback(work, base.cpu)
            waits[name](work, group)
            return base.cpu()

        with ThreadPoolExecutor(1) as thread:
            if not torch.equal(thread.submit(read).result() if elsewhere else read(), wanted):
                stale.append((name, "on another thread" * elsewhere))
        work.wait()
    dist.destroy_process_group(group)
    return stale


@pytest.mark.parametrize("size", [5, 20_000], ids=["through the host", "between devices"])
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_after_any_wait_on_any_thread_a_view_holds_its_result(ranks, call, size):
    assert ranks.run(reads_a_view, call, size, timeout=120) == [[]] * 4


def writes_beside_a_view(dtype, post=lambda receive: receive()):
    """The core rewrites all of a base to change a part, so of two such writes at once, one is lost."""
    rank, lost = dist.get_rank(), 0
    for step in range(40):
        base, count = torch.zeros(1 << 10, dtype=dtype).to("tpu"), 0
        future, rest = post(lambda base=base: dist.irecv(base[:5], rank ^ 1).get_future()), base[5:]
        dist.send(torch.full((5,), 1.0 + rank + step, dtype=dtype), rank ^ 1)
        while count < 200 and not future.done():
            rest.add_(1)
            count += 1
        future.wait()
        lost += base.tolist() != [1 + (rank ^ 1) + step] * 5 + [count] * len(rest)
    return lost


def writes_on_a_thread(dtype):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(writes_beside_a_view, dtype).result()


def posts_on_a_thread(dtype):
    with ThreadPoolExecutor(1) as thread:
        return writes_beside_a_view(dtype, lambda receive: thread.submit(receive).result())


@pytest.mark.parametrize("program", [writes_beside_a_view, writes_on_a_thread, posts_on_a_thread])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_futures_view_and_the_programs_writes_beside_it_both_last(ranks, program, dtype):
    assert ranks.run(program, dtype) == [0] * 4


def a_future_ends_during_a_region(waits_inside):
    with fresh_world(20) as rank:
        x, base = data(rank).to("tpu"), torch.zeros(8).to("tpu")
        future = dist.irecv(base[:5], rank ^ 1).get_future()
        # Its message comes before an odd rank's region, and during an even rank's.
        time.sleep(0.3 * (rank % 2))
        dist.send(data(rank, 1), rank ^ 1)
        if rank % 2:
            future.wait()
        with tpu_dist.spmd_safe():
            x = x * 2
            time.sleep(0.6 * (1 - rank % 2))
            if waits_inside:
                future.wait()
            dist.all_reduce(x := x + 1)
        future.wait()
        assert torch.equal(x.cpu(), 2 * total() + 4) and torch.equal(base.cpu()[:5], data(rank ^ 1, 1))


@pytest.mark.parametrize("waits_inside", [False, True])
def test_a_future_does_not_cut_a_region_on_one_rank(ranks, waits_inside):
    ranks.run(a_future_ends_during_a_region, waits_inside, timeout=60)


def a_region_waits_for_a_call_behind_a_callback():
    with fresh_world(20) as rank:
        group, release = dist.new_group(TRIO), hold_back(2)
        x, y, z = (data(rank, step).to("tpu") for step in range(3))
        if rank < 3:
            work = dist.all_reduce(x, group=group, async_op=True)
            if rank == 2:
                work.wait()
                time.sleep(0.5)
            work.get_future().then(lambda _: 0)
            future = dist.all_reduce(y, group=group, async_op=True).get_future()
            release()
        with tpu_dist.spmd_safe():
            if rank < 3:
                future.wait()
            dist.all_reduce(z := z + 1)
        assert torch.equal(z.cpu(), total(2) + 4)
        assert rank == 3 or torch.equal(y.cpu(), total(1, members=TRIO))


def test_a_region_can_wait_for_a_call_behind_a_callback(ranks):
    ranks.run(a_region_waits_for_a_call_behind_a_callback, timeout=60)


def keeps_futures():
    kept, tensors = [], []
    for step in range(5):
        x = data(dist.get_rank(), step, shape=(10,))[::2]
        kept.append(dist.all_reduce(x, async_op=True).get_future().then(lambda _: 0))
        kept[-1].wait()
        tensors.append(weakref.ref(x))
    dist.barrier()
    gc.collect()
    return [tensor() is not None for tensor in tensors[:3]]


def test_a_callbacks_future_does_not_keep_its_calls_tensors(ranks):
    assert ranks.run(keeps_futures) == [[False] * 3] * 4


def calls_another_group_from_a_callback():
    with fresh_world(20) as rank, warnings.catch_warnings(record=True, action="always") as caught:
        group, other, release = dist.new_group(TRIO), dist.new_group(TRIO), hold_back(2)
        if rank < 3:
            x, future = data(rank, 1), dist.all_reduce(data(rank), group=group, async_op=True).get_future()
            future = future.then(lambda _: dist.all_reduce(x, group=other))
            release()
            future.wait()
            assert torch.equal(x, total(1, members=TRIO))
        return any("on another group" in str(warning.message) for warning in caught)


def test_a_callbacks_collective_on_another_groups_cpu_tensors_warns(ranks):
    assert ranks.run(calls_another_group_from_a_callback, timeout=60)[:2] == [True, True]
