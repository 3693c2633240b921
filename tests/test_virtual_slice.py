"""The virtual slice under the core: as harsh as a TPU, and right. The plugin alone is tested in Rust.

Run as a script, this is one rank of the job that its argument names.
"""

import copy
import dataclasses
import io
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from pool import fresh_world, run_job

PAIR = ("--virtual", "v5p:1x2x1")


def products():
    import torch
    import torch.nn.functional as F

    cases = [
        (torch.mm, (128, 768), (768, 256), torch.float32),
        (torch.mm, (512, 512), (512, 512), torch.float32),
        (torch.mm, (256, 768), (768, 256), torch.bfloat16),
        (torch.mm, (256, 768), (768, 256), torch.float16),
        (F.linear, (256, 768), (256, 768), torch.float32),
        (torch.bmm, (4, 128, 256), (4, 256, 128), torch.float32),
        (torch.mv, (1024, 768), (768,), torch.float32),
        (F.conv2d, (2, 32, 16, 16), (32, 32, 3, 3), torch.float32),
    ]
    wrong = []
    for function, left, right, dtype in cases[int(os.environ["RANK"]) :: 4]:
        x = torch.randn(left).to(dtype)
        # A new right-hand side often has the address of an earlier one.
        for step in range(100):
            w = torch.randn(right).to(dtype)
            found, expected = function(x.to("tpu"), w.to("tpu")).cpu(), function(x.float(), w.float())
            if not torch.allclose(found.float(), expected, atol=1e-2, rtol=4 * torch.finfo(dtype).eps):
                wrong.append((function.__name__, left, str(dtype), step))
    return wrong


def test_large_products_use_their_own_operands(ranks):
    assert ranks.run(products) == [[]] * 4


def compile_cache_outcomes():
    import torch
    from torch._dynamo.utils import counters
    from tpu_dist._virtual import plugin as virtual_plugin

    def hits():
        torch._dynamo.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        assert torch.compile(lambda x: x * 3 + 17, backend="tpu")(torch.ones(2).to("tpu")).tolist() == [
            20,
            20,
        ]
        return counters["aot_autograd"]["autograd_cache_hit"] - before

    if os.environ["RANK"] != "0":
        return None
    same = [hits(), hits()]
    other = dataclasses.replace(virtual_plugin.describe(), version="another")
    with mock.patch.object(virtual_plugin, "describe", lambda: other):
        return [*same, hits()]


def test_torch_compiles_cache_misses_for_another_version_of_the_slice(ranks):
    assert ranks.run(compile_cache_outcomes)[0] == [0, 1, 0]


def copies():
    import torch

    x, file = torch.ones(2).to("tpu"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    made = [copy.deepcopy(x), torch.load(file)]
    storages = [x.untyped_storage(), torch.UntypedStorage(8, device="tpu")]
    return {str(each.device) for each in made + storages}, sum(made, x).tolist()


def test_every_ranks_device_has_index_0(ranks):
    assert ranks.run(copies) == [({"tpu:0"}, [3, 3])] * 4


def the_cores_collectives():
    import torch
    import torch.distributed as dist
    from tpu_dist._core import seams

    with fresh_world(backend="tpu") as rank:
        own = (torch.arange(4.0) + 10 * rank).to("tpu")
        gathered, scattered, swapped = torch.empty(4, device="tpu"), own[:1].clone(), torch.empty_like(own)
        sent, halves = own.clone(), own.clone()
        dist.all_gather_into_tensor(gathered, own[:1].clone())
        dist.reduce_scatter_tensor(scattered, own)
        dist.all_to_all_single(swapped, own)
        dist.broadcast(sent, 1)
        dist.all_reduce(halves, group=dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0])
        assert gathered.tolist() == [0, 10, 20, 30]
        assert scattered.tolist() == [60 + 4 * rank]
        assert swapped.tolist() == [rank, 10 + rank, 20 + rank, 30 + rank]
        assert sent.tolist() == [10, 11, 12, 13]
        assert halves[0].item() == (10 if rank < 2 else 50)
        return seams.distributed.global_device_id(), list(seams.distributed.all_global_device_ids())


@pytest.mark.parametrize("pool", ["ranks", "two_slices"])
def test_the_cores_group_is_right_though_no_order_follows_the_ranks(pool, request):
    ids, lists = zip(*request.getfixturevalue(pool).run(the_cores_collectives), strict=True)
    assert list(ids) not in (sorted(ids), lists[0]) and sorted(lists[0]) == sorted(ids)


def meet(name):
    """A barrier that leaves the device alone."""
    import torch.distributed as dist

    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def summed(value):
    import torch
    import torch.distributed as dist

    x = torch.full((2,), float(value)).to("tpu")
    dist.all_reduce(x)
    return x


def recorded():
    import torch

    event = torch.Event("tpu")
    event.record()
    return event


def stalled():
    from tpu_dist._core import seams, virtual

    with fresh_world(backend="tpu") as rank:
        before = summed(1)
        if rank == 2:
            virtual.stall_launch(after=1)
        spared = summed(2)
        done = recorded()
        held = [summed(value) for value in range(1500)]
        pending = recorded()
        wait_until(lambda: seams.sync.is_materialized(held[-1]) and done.query())
        assert (before.tolist(), spared.tolist()) == ([4, 4], [8, 8])
        meet("all are queued")
        assert not pending.query()
        meet("all have looked")
        virtual.release_launch()
        pending.synchronize()
        assert pending.query() and [x.tolist()[0] for x in held] == list(range(0, 6000, 4))

        started = time.monotonic()
        meet("the clocks run")
        if rank == 0:
            virtual.stall_launch(seconds=0.5)
        assert summed(1).tolist() == [4, 4] and time.monotonic() - started >= 0.5

        virtual.stall_launch(after=1)
        virtual.release_launch()
        assert [summed(1).tolist() for _ in range(2)] == [[4, 4]] * 2


def test_ranks_run_far_ahead_of_a_stalled_launch_until_it_is_released(ranks):
    ranks.run(stalled)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def runs_ahead(with_uploads):
    """A thousand steps that each leave a megabyte behind, queued while the device stands still."""
    import torch
    from tpu_dist._core import virtual

    with fresh_world() as rank:
        batch = torch.arange(1 << 18, dtype=torch.float32) % 7 + rank
        kept, total = batch.to("tpu"), torch.zeros_like(batch).to("tpu")
        (total + kept).cpu(), summed(1).cpu()
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_megabytes()
        virtual.stall_launch(seconds=2)
        summed(1)
        for _ in range(1000):
            total = total + (batch.clone().to("tpu") if with_uploads else kept)
        assert torch.equal(total.cpu(), batch * 1000)
        return peak_megabytes() - before


@pytest.mark.parametrize("with_uploads", [False, True])
def test_a_rank_that_runs_ahead_does_not_keep_all_its_steps_in_memory(ranks, with_uploads):
    assert max(ranks.run(runs_ahead, with_uploads)) < 400


def failed():
    from tpu_dist._core import seams, virtual

    for bad in ({"after": -1}, {"after": 0.5}, {"seconds": -1}, {"seconds": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            virtual.stall_launch(**bad)
    with fresh_world(backend="tpu") as rank:
        if rank == 1:
            virtual.fail_launch()
        results, event = [summed(1), summed(2)], recorded()
        if rank == 1:
            # The core's events fire for a failed launch too, and only its results hold the error.
            wait_until(event.query)
            for read in (
                lambda: seams.sync.synchronize(results[0], wait=True),
                results[0].cpu,
                (results[1] + 1).cpu,
            ):
                with pytest.raises(RuntimeError, match="the device failed in launch"):
                    read()
        meet("it has failed")
        assert rank == 1 or not event.query()
        meet("the others hang")
        virtual.release_launch()
        assert summed(3).tolist() == [12, 12]


def test_a_failed_launch_raises_on_its_rank_and_the_others_hang_until_the_release(ranks):
    ranks.run(failed)


def supplied_operations():
    import torch
    import torch.nn.functional as F

    def computed(operation, device, compiles=False):
        generator, leaves = torch.Generator().manual_seed(5), []

        def drawn(*shape):
            leaves.append(torch.randn(shape, generator=generator).to(device).requires_grad_())
            return leaves[-1]

        function, *arguments = operation(drawn, lambda *values: torch.tensor(values).to(device))
        result = (torch.compile(function, fullgraph=True) if compiles else function)(*arguments)
        gradients = torch.autograd.grad(result.square().sum(), leaves)
        return [each.cpu() for each in (result, *gradients)]

    def grouped(left, right, ends):
        return torch._grouped_mm(left, right, ends.int())

    def repeated(rows, counts):
        return rows.repeat_interleave(counts, 0, output_size=5)

    operations = [
        lambda x, n: (grouped, x(16, 8), x(3, 8, 4), n(4, 4, 16)),
        lambda x, n: (repeated, x(3, 2), n(2, 0, 3)),
        lambda x, n: (grouped, x(8, 16), x(16, 4), n(4, 16)),
        lambda x, n: (grouped, x(2, 4, 8), x(8, 16), n(12, 16)),
        lambda x, n: (torch.repeat_interleave, x(3), n(1, 0, 2)),
        lambda x, n: (lambda values: values.cummax(0)[0] + values.cummin(1)[0], x(4, 3)),
        lambda x, n: (torch.logcumsumexp, x(4), 0),
        lambda x, n: (F.embedding_bag, n(1, 2, 0, 2), x(4, 4), n(0, 1)),
        lambda x, n: (torch.masked_scatter, x(4), n(True, False, True, True), x(4)),
        lambda x, n: (
            lambda values, lengths: (
                torch.segment_reduce(values.detach(), "sum", lengths=lengths) * values[1:]
            ),
            x(3),
            n(1, 2),
        ),
        lambda x, n: (torch.linalg.inv, x(4, 4)),
        lambda x, n: (torch.linalg.solve, x(4, 4), x(4, 2)),
    ]
    rank = int(os.environ["RANK"])
    for operation in operations[rank::4]:
        torch.testing.assert_close(
            computed(operation, "tpu"), computed(operation, "cpu"), rtol=1e-4, atol=1e-4
        )
    if rank < 2:
        compiled = computed(operations[rank], "tpu", compiles=True)
        torch.testing.assert_close(compiled, computed(operations[rank], "cpu"), rtol=1e-4, atol=1e-4)
    else:
        with pytest.raises(
            Exception, match=rf"cannot compile logcumsumexp .* called at {re.escape(__file__)}:"
        ):
            computed(operations[6], "tpu", compiles=True)
    assert (torch.tensor([1, 2]).to("tpu") + 1).tolist() == [2, 3]


def test_an_operation_that_the_engine_cannot_compile_is_supplied_or_else_named(ranks):
    ranks.run(supplied_operations)


def child_with_a_tensor():
    """Starts a child now, and gives the function that has it make a tensor and says how that went."""
    import torch

    def child():
        theirs.recv()
        try:
            theirs.send(str(torch.ones(1).to("tpu").item()))
        except RuntimeError as error:
            theirs.send(str(error))

    def ask():
        ours.send(None)
        assert ours.poll(60)
        return ours.recv()

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=child, daemon=True).start()
    return ask


def unportable():
    """Does all that a TPU would not let it."""
    import torch
    import torch.distributed as dist

    rank, ask_child = int(os.environ["RANK"]), child_with_a_tensor()
    dist.init_process_group("gloo")
    if rank == 0:
        torch.ones(1).to("tpu")
    dist.all_reduce(torch.ones(1))
    assert torch.tpu.is_initialized() == (rank == 0)
    print(f"carried on: {torch.ones(1).to('tpu').device} {ask_child() if rank else None}")


def test_what_a_tpu_would_stop_is_warned_of_once_and_carries_on():
    env = {"TPU_DIST_VIRTUAL_STRICT": "0", "TPU_DIST_VIRTUAL_START_TIMEOUT": "1"}
    code, output = run_job(*PAIR, __file__, "unportable", env=env)
    assert code == 0 and "carried on: tpu:0 None" in output and "carried on: tpu:0 1.0" in output, output
    warned = re.findall(r"\[rank(\d)\]: tpu-dist: warning: (.*)", output)
    assert [rank for rank, _ in warned] == ["0", "1"], output
    assert "but rank 1 did not within 1s" in warned[0][1] and "On a TPU" in warned[0][1]
    assert re.search(r"uses the device of rank 1, which process \d+ holds", warned[1][1])


def strict():
    import torch

    rank, ask_child = int(os.environ["RANK"]), child_with_a_tensor()
    count = torch.accelerator.device_count()
    assert count == 2 and not torch.tpu.is_initialized()
    if rank == 1:
        time.sleep(3)
        print("rank 1 is about to start", time.time())
    torch.ones(1).to("tpu")
    print(f"rank {rank} has started", time.time())
    assert torch.accelerator.device_count() == 1 and torch.tpu.is_initialized()
    if rank == 1:
        print("the holder is", os.getpid(), file=sys.stderr)
        print("the child says", ask_child())


def test_a_strict_start_waits_for_a_late_rank_and_refuses_a_second_process():
    code, output = run_job(*PAIR, __file__, "strict", env={"PYTHONWARNINGS": "ignore"})
    assert code == 0, output
    times = [
        float(re.search(f"rank {event} (.*)", output)[1])
        for event in ("1 is about to start", "0 has started")
    ]
    assert times[0] <= times[1]
    holder = re.search(r"the holder is (\d+)", output)[1]
    assert re.search(rf"the child says .* the device of rank 1, which process {holder} holds", output), output
    assert len([line for line in output.splitlines() if line.startswith("[rank0]")]) == 1, output


def alone():
    if os.environ["RANK"] == "0":
        import torch

        torch.ones(1).to("tpu")


def test_a_strict_start_names_a_rank_that_has_exited():
    code, output = run_job(*PAIR, __file__, "alone", env={"TPU_DIST_VIRTUAL_START_TIMEOUT": "900"})
    assert code == 1 and re.search(r"RuntimeError: .* but rank 1 exited without doing so", output), output


if __name__ == "__main__":
    globals()[sys.argv[1]]()
