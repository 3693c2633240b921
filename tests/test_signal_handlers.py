"""A signal handler runs during a wait, and its own calls come after the call that it has interrupted."""

import contextlib
import os
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from reference import reduced, values
from test_faults import doomed_world

LIMIT = timedelta(seconds=60)


def given(rank, size=6):
    return values(torch.float32, (size,), rank, size)


def total(ranks=range(4), size=6):
    return reduced("SUM", [given(rank, size) for rank in ranks])


def signal_once_waiting(number):
    """Signals this process when its main thread has stayed at one instruction for a while."""

    def watch():
        seen = []
        while len(seen) < 6 or len(set(seen[-6:])) > 1:
            time.sleep(0.05)
            frame = sys._current_frames()[threading.main_thread().ident]
            seen.append((frame.f_code, frame.f_lasti))
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def signalled(key, handler):
    """Rank 0's handler starts during its next wait. The others enter the body only then."""
    store = dist.distributed_c10d._get_default_store()

    def handle(*_):
        assert threading.current_thread() is threading.main_thread()
        store.set(key, "")
        handler()

    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        assert signal.getsignal(signal.SIGUSR1) is handle
        signal_once_waiting(signal.SIGUSR1) if dist.get_rank() == 0 else store.wait([key], LIMIT)
        yield
    finally:
        assert signal.signal(signal.SIGUSR1, previous) is handle


def waits(kind, device, group):
    """A call in which rank 0 waits for the others, which returns its result; and what that should be."""
    rank, x = dist.get_rank(), given(dist.get_rank()).to(device)
    pair, _ = dist.new_subgroups(2) if kind == "vote" else (None, None)

    def reduce(tensor=x, group=group):
        return dist.all_reduce(tensor, group=group), tensor

    def work():
        return dist.all_reduce(x, group=group, async_op=True).wait(LIMIT), x

    def message():
        return dist.recv(x, 1, group) if rank == 0 else rank == 1 and dist.send(x, 0, group), x

    def gather():
        parts = [torch.empty_like(x) for _ in range(4)]
        return dist.all_gather(parts, x, group), torch.cat(parts)

    def behind_a_callback():
        future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        future.then(lambda _: None)
        return reduce(x.cpu())

    if kind in ("known call", "work", "vote"):
        for _ in range(2):
            reduce(torch.ones(6).to(device), pair or group)[1].cpu()
    return {
        "first call": (reduce, total()),
        "known call": (reduce, total()),
        "general path": (gather, torch.cat([given(each) for each in range(4)])),
        "work": (work, total()),
        "vote": (lambda: reduce(x, pair), total([rank, rank ^ 1])),
        "barrier": (lambda: (dist.barrier(group), x), given(rank)),
        "monitored barrier": (lambda: (dist.monitored_barrier(group), x), given(rank)),
        "message": (message, given(rank or 1)),
        "callback": (behind_a_callback, total()),
    }[kind]


def calls_in_a_handler(key, kind, device, is_same_group):
    group = dist.new_group(timeout=LIMIT)
    call, expected = waits(kind, device, group)
    order, last = given(dist.get_rank(), 3).to(device), given(dist.get_rank(), 5).to(device)
    seen = []

    def stop():
        dist.broadcast(order, 0, group if is_same_group else None)
        dist.all_reduce(last, group=group)
        seen.append(last.cpu())

    with signalled(key, stop):
        _, result = call()
        result = result.cpu()
        if dist.get_rank():
            stop()
        assert len(seen) == 1
    assert torch.equal(result, expected)
    assert torch.equal(order.cpu(), given(0, 3)) and torch.equal(seen[0], total(size=5))
    dist.destroy_process_group(group)


KINDS = ["first call", "general path", "work", "vote", "barrier", "monitored barrier", "message", "callback"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_handlers_calls_follow_the_interrupted_one(ranks, tmp_path, kind, device):
    ranks.run(calls_in_a_handler, str(tmp_path), kind, device, True)


def test_they_follow_a_call_that_has_a_plan(ranks, tmp_path):
    ranks.run(calls_in_a_handler, str(tmp_path), "known call", "cpu", True)


def test_they_follow_a_call_on_another_group(ranks, tmp_path, device):
    ranks.run(calls_in_a_handler, str(tmp_path), "first call", device, False)


def calls_during_a_handshake(key, is_same_graph):
    def graph(tensor, act):
        with tpu_dist.spmd_safe():
            return functional.all_reduce(act(tensor), "sum", group) + 1

    def prepare_then_signal():
        del backend.prepare_graph
        stack.enter_context(signalled(key, give_order))

    def give_order():
        # Its modes must neither reach the graph, nor be lost while it is set aside.
        with torch.inference_mode():
            dist.broadcast(order, 0, group)
            assert torch.is_inference_mode_enabled()

    rank, group = dist.get_rank(), dist.new_group(timeout=LIMIT)
    acts = [torch.neg if each or is_same_graph else torch.abs for each in range(4)]
    order, backend = given(rank, 3).to("tpu"), group._get_backend(torch.device("tpu"))
    backend.prepare_graph = prepare_then_signal
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        result = torch.compile(graph, backend="tpu")(given(rank).to("tpu"), acts[rank])
        if rank:
            dist.broadcast(order, 0, group)
    assert not result.is_inference() and torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert torch.equal(result.cpu(), sum(act(given(each)) for each, act in enumerate(acts)) + 1)
    assert torch.equal(order.cpu(), given(0, 3))
    torch._dynamo.reset()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("is_same_graph", [True, False], ids=["fused", "split"])
def test_they_follow_a_compiled_graph(ranks, tmp_path, is_same_graph):
    ranks.run(calls_during_a_handshake, str(tmp_path), is_same_graph)


def calls_during_a_compile(device):
    """The signal comes while the call runs Python of ours, with its turn held."""
    from tpu_dist import _world

    group, x, last = (
        dist.new_group(timeout=LIMIT),
        given(dist.get_rank(), 77).to(device),
        torch.ones(2).to(device),
    )
    executor, seen = _world.current.executor, []

    def compile_after_a_signal(*args, compile=executor.compile):
        if dist.get_rank() == 0 and not seen:
            seen.append(signal.raise_signal(signal.SIGUSR1))
        return compile(*args)

    previous = signal.signal(signal.SIGUSR1, lambda *_: dist.all_reduce(last, group=group))
    executor.compile = compile_after_a_signal
    try:
        dist.all_reduce(x, group=group)
        if dist.get_rank():
            dist.all_reduce(last, group=group)
    finally:
        del executor.compile
        signal.signal(signal.SIGUSR1, previous)
    assert torch.equal(x.cpu(), total(size=77)) and last.tolist() == [4, 4]
    dist.destroy_process_group(group)


def test_they_follow_a_call_that_is_compiling(ranks):
    ranks.run(calls_during_a_compile, "tpu")


def sets_a_flag(key, device):
    x = given(dist.get_rank(), 79).to(device)
    with signalled(key, lambda: None):
        dist.all_reduce(x)
    assert torch.equal(x.cpu(), total(size=79))


def test_a_handler_that_makes_no_call_runs_during_the_wait(ranks, tmp_path, device):
    ranks.run(sets_a_flag, str(tmp_path), device)


def raises(folder, device, after_a_call):
    def handler():
        if after_a_call:
            dist.barrier()
        sys.exit(7)

    with doomed_world(folder) as rank:
        x = given(rank).to(device)
        with signalled(f"{folder}/signal", handler):
            if rank == 0:
                with pytest.raises(SystemExit, match="7"):
                    dist.all_reduce(x)
            elif after_a_call:
                dist.all_reduce(x)
                dist.barrier()
        assert torch.equal(x.cpu(), total() if after_a_call else given(rank))


@pytest.mark.parametrize("after_a_call", [False, True])
def test_a_handlers_exception_comes_out_of_the_call(ranks, tmp_path, device, after_a_call):
    ranks.run(raises, tmp_path, device, after_a_call)


def is_interrupted_twice(folder):
    def handler():
        signal_once_waiting(signal.SIGINT)
        dist.barrier()

    with doomed_world(folder) as rank, signalled(f"{folder}/signal", handler):
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(torch.ones(1))


def test_ctrl_c_ends_a_wait_behind_which_a_handler_waits(ranks, tmp_path):
    ranks.run(is_interrupted_twice, tmp_path)
