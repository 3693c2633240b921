"""The fast path gives what the general one gives, and leaves alone what is not its own."""

import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import test_collectives as suite
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from pool import fresh_world
from reference import LAYOUTS, MOVING, OPS, REDUCING, Case, bits, is_meaningful, values
from test_completion import await_failure
from test_faults import doomed_world
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from tpu_dist import _fast_path, _native

OWN_STORE = "cpu:tpu_dist,tpu:tpu_dist"
"""A world of this backend has a store of its own. A later gloo group would take these ones' addresses."""


def taken():
    """Gives a function that says how many calls the fast path has taken since."""
    before = _fast_path.path.calls
    return lambda: _fast_path.path.calls - before


def only_general(is_general):
    """For the groups that are made in the body."""
    return mock.patch.object(_native, "Plans", lambda _: None) if is_general else contextlib.nullcontext()


def records():
    with tempfile.TemporaryDirectory() as folder:
        _, *lines = tpu_dist.save_flight_record(folder).read_text().splitlines()
    fields = ("group", "number", "call", "digest", "site", "route")
    return [[json.loads(line)[field] for field in fields] for line in lines]


def mine(shape, *seed, dtype=torch.float32):
    return values(dtype, shape, dist.get_rank(), *seed)


def total(shape, *seed, dtype=torch.float32):
    return sum(values(dtype, shape, rank, *seed) for rank in range(4))


def every_case(device):
    cases = [
        Case(name, layout=layout, asynchronous=layout == "offset")
        for name in REDUCING + MOVING
        for layout in LAYOUTS
    ]
    cases += [Case(name, asynchronous=True) for name in REDUCING + MOVING]
    cases += [Case("all_to_all_single", uneven=True), Case("all_reduce", shape=(0,))]
    cases += [
        Case(name, dtype, (5,), op)
        for name, dtype in (("all_reduce", torch.int32), ("reduce_scatter_single", torch.bfloat16))
        for op in OPS
        if is_meaningful(op, dtype)
    ]
    cases += [
        Case(name, dtype)
        for name in ("broadcast", "all_gather_single")
        for dtype in (torch.complex64, torch.float8_e5m2, torch.bool)
    ]
    suite.check_cases(device, cases)


def through(device, is_general):
    with only_general(is_general), fresh_world(), warnings.catch_warnings(action="ignore"):
        fast = taken()
        # The second time, each call finds its plan made.
        for _ in range(2):
            for program in (every_case, suite.aliased, suite.coalesced, suite.extremes, suite.odd_tensors):
                program(device)
            suite.wrong_arguments(device)
        return records(), fast()


def test_the_suite_gives_the_same_results_and_records_through_each_path(ranks, device):
    general, fast = (ranks.run(through, device, is_general) for is_general in (True, False))
    for (slow_records, none), (fast_records, many) in zip(general, fast, strict=True):
        assert fast_records == slow_records and none == 0 and many > len(fast_records) / 2


def errors_through(folder, device, is_general):
    def x(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype).to(device)

    def error_of(call):
        with pytest.raises(Exception) as caught:
            call()
        fields = (getattr(caught.value, name, None) for name in ("ranks", "call", "sequence_number"))
        return type(caught.value), re.sub(r"0x\w+", "", str(caught.value)).partition("Invoked")[0], *fields

    with only_general(is_general), doomed_world(folder) as rank:
        dist.all_reduce(x(2))
        world, options = dist.group.WORLD, dist.AllreduceOptions()
        wrong = [
            lambda: dist.all_reduce([x(2)]),
            lambda: dist.all_reduce(x(2), "sum"),
            lambda: dist.all_reduce(x(2), None),
            lambda: dist.all_reduce(x(2), dist.ReduceOp.BAND),
            lambda: dist.all_reduce(x(2), op=dist.ReduceOp.MAX, tensor=x(2)),
            lambda: dist.all_reduce(x(2), dist.ReduceOp.SUM, None, False, 1),
            lambda: dist.all_reduce(x(2), groups=None),
            lambda: dist.all_reduce(x(2), async_op="yes"),
            lambda: dist.all_reduce(x(2, dtype=torch.complex64), dist.ReduceOp.MAX),
            lambda: dist.all_gather_single(x(7), x(2)),
            lambda: dist.all_gather_single(x(8)),
            lambda: dist.all_to_all_single(x(8), x(8, dtype=torch.int32)),
            lambda: dist.reduce_scatter_single(x(2), x(7)),
            lambda: world.broadcast([x(2), x(2)], dist.BroadcastOptions()),
            lambda: world.allreduce([x(2)], dist.BroadcastOptions()),
            lambda: world.all_gather_single([x(8)], [x(2)], dist.distributed_c10d.AllgatherOptions()),
            lambda: world.all_gather_single(x(8), x(2), options),
            lambda: world.allreduce_coalesced(x(2), dist.AllreduceCoalescedOptions()),
        ]
        return [*map(error_of, wrong), error_of(lambda: dist.all_reduce(x(3 + (rank == 2))))]


def test_errors_are_the_same_through_each_path(ranks, tmp_path, device):
    general, fast = (ranks.run(errors_through, tmp_path, device, is_general) for is_general in (True, False))
    assert fast == general
    assert all(errors[-1][0] is tpu_dist.CollectiveMismatchError for errors in fast)


def one_line_and_one_size(device):
    """All come from one line with 48 bytes of storage, so only the plans' guards tell them apart."""
    views = [
        lambda x: x,
        lambda x: x.view(3, 4),
        lambda x: x.view(4, 3),
        lambda x: x.view(4, 3).t(),
        lambda x: x[:6],
        lambda x: x[6:],
        lambda x: x[::2],
        lambda x: x.view(torch.int32),
        lambda x: torch.nn.Parameter(x, requires_grad=False),
        lambda x: x.view(2, 6),
    ]
    dist.barrier()
    fast = taken()
    for step in range(4):
        for index, view in enumerate(views):
            for where in ("cpu", device):
                expected = mine((12,), step, index)
                with torch.inference_mode(step in (1, 2)):
                    x = expected.to(where, copy=True)
                with torch.inference_mode(step == 1):
                    dist.all_reduce(view(x), dist.ReduceOp.MAX)
                every = torch.stack([view(values(x.dtype, (12,), rank, step, index)) for rank in range(4)])
                view(expected).copy_(every.amax(0))
                assert torch.equal(bits(x), bits(expected)), (step, index, where)
    return fast()


def test_a_plan_serves_only_the_tensors_that_it_was_made_for(ranks, device):
    assert all(count >= 40 for count in ranks.run(one_line_and_one_size, device))


def keeps_identity(device):
    dist.barrier()
    fast = taken()
    for step in range(3):
        x = mine((4,), step).to(device)
        view, copy, address, version = x[1:3], x.clone(), x.data_ptr(), x._version
        dist.all_reduce(x)
        assert (x.data_ptr(), x._version) == (address, version)
        assert torch.equal(view.cpu(), total((4,), step)[1:3]) and torch.equal(copy.cpu(), mine((4,), step))
    return fast()


def test_a_result_reaches_views_and_no_copies_and_is_hidden_from_autograd(ranks, device):
    assert ranks.run(keeps_identity, device) == [3] * 4


def by_entrance(entrance):
    model = DistributedDataParallel(torch.nn.Linear(2, 2).to("tpu"))
    x, options = mine((2,)).to("tpu"), dist.AllreduceOptions()
    call = {
        "function": lambda: dist.all_reduce(x.clone()),
        "method": lambda: dist.group.WORLD.allreduce([x.clone()], options).wait(),
        "functional": lambda: functional.all_reduce(x, "sum", dist.group.WORLD).wait(),
        "reducer": lambda: model(x).sum().backward(),
    }[entrance]
    for _ in range(3):
        call()
    fast, seen = taken(), []
    with watching(seen):
        call()
    return fast(), {os.path.basename(code.co_filename) for code in seen}, {code.co_name for code in seen}


@contextlib.contextmanager
def watching(seen):
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("entrance", ["function", "method", "functional", "reducer"])
def test_a_repeated_call_runs_none_of_the_backends_python(ranks, entrance):
    for count, files, names in ranks.run(by_entrance, entrance):
        assert count == 1 and files.isdisjoint({"_backend.py", "_operands.py", "executor.py"}), files
        assert entrance != "function" or "distributed_c10d.py" not in files
        assert entrance != "method" or "hold" in names, "it came through the dispatcher"


def watched(device, watcher):
    seen, x = [], mine((3,)).to(device)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    def call(tensor):
        dist.all_reduce(tensor, group=group)
        return tensor

    def noting(*args):
        seen.append("all_reduce")
        return method(*args)

    group, method = dist.new_group(), dist.ProcessGroup.allreduce
    for _ in range(3):
        call(x.clone())
    if watcher == "fake tensors":
        calls = group._get_sequence_number_for_group()
        with FakeTensorMode() as mode:
            call(mode.from_tensor(x))
        assert group._get_sequence_number_for_group() == calls
        seen.append("all_reduce")
        call(x)
    elif watcher in ("tracing", "tracing before dispatch"):
        graph = make_fx(call, pre_dispatch=watcher != "tracing")(x)
        seen += [str(node.target) for node in graph.graph.nodes]
    elif watcher == "profiler":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call(x)
        seen += [event.name for event in profile.events() if event.name.startswith("c10d")]
    elif watcher == "hook":
        group.register_pre_hook(1, lambda _: seen.append("all_reduce"))
        call(x)
    elif watcher == "subclass":
        call(x.as_subclass(Subclass))
    else:
        wrapper = mock.patch.object(dist.ProcessGroup, "allreduce", noting)
        with {"dispatch mode": Dispatch(), "function mode": Functions(), "wrapper": wrapper}[watcher]:
            call(x)
    assert watcher == "tracing before dispatch" or torch.equal(x.cpu(), total((3,)))
    dist.destroy_process_group(group)
    return seen


@pytest.mark.parametrize(
    "watcher",
    [
        "dispatch mode",
        "function mode",
        "fake tensors",
        "subclass",
        "tracing",
        "tracing before dispatch",
        "profiler",
        "hook",
        "wrapper",
    ],
)
def test_what_watches_a_call_sees_one_that_has_a_plan(ranks, device, watcher):
    for seen in ranks.run(watched, device, watcher):
        assert any(re.search("all_?reduce", name) for name in seen), seen


def checked_by_torch(variable, value):
    with fresh_world(backend=OWN_STORE, **{variable: value}) as rank:
        dist.set_debug_level_from_env()
        try:
            group = dist.new_group()
            for _ in range(3):
                dist.all_reduce(torch.ones(2), group=group)
            x = torch.full((2,), torch.nan) if "NAN" in variable else torch.ones(2 + rank)
            with pytest.raises(RuntimeError) as caught:
                dist.all_reduce(x, group=group)
        finally:
            dist.set_debug_level(dist.DebugLevel.OFF)
        return str(caught.value)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("TORCH_DIST_NAN_CHECK", "1", "NaN"), ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", "Detected mismatch")],
)
def test_torchs_own_checks_still_run(ranks, variable, value, words):
    assert all(words in message for message in ranks.run(checked_by_torch, variable, value))


@fresh_world(backend=OWN_STORE)
def beside_other_backends():
    mixed, cores = dist.new_group(backend="cpu:gloo,tpu:tpu_dist"), dist.new_group(backend="tpu")
    counts = []
    for group, device in ((mixed, "tpu"), (mixed, "cpu"), (cores, "tpu")):
        dist.all_reduce(mine((3,)).to(device), group=group)
        fast, ours = taken(), suite.counted("host_calls")
        for step in range(3):
            x = mine((3,), step).to(device)
            dist.all_reduce(x, group=group)
            assert torch.equal(x.cpu(), total((3,), step))
        counts.append((fast(), ours()))
    dist.destroy_process_group(mixed)
    dist.destroy_process_group(cores)
    return counts


def test_other_backends_keep_their_calls(ranks):
    assert ranks.run(beside_other_backends) == [[(3, 0), (0, 0), (0, 0)]] * 4


def kept_by_cpp(device):
    """DDP gives its reducer a Work, and drops it."""
    rank, model = dist.get_rank(), torch.nn.Linear(2, 1, bias=False).to(device)
    wrapped = DistributedDataParallel(model)
    # `join` puts a warning filter of its own before the process's others.
    with warnings.catch_warnings(), wrapped.join(divide_by_initial_world_size=False):
        for _ in range(3 + (rank >= 2)):
            model.zero_grad()
            wrapped(torch.full((1, 2), rank + 1.0).to(device)).sum().backward()
    return model.weight.grad.tolist()


def test_a_work_outlives_its_last_name_in_python(ranks, device):
    assert ranks.run(kept_by_cpp, device, timeout=60)[2:] == [[[3.5, 3.5]]] * 2


def after_a_graph_break(index):
    def broadcast(y):
        dist.broadcast(y, 2)

    def function(y):
        dist.all_reduce(y, async_op=True).wait()

    def method(y):
        allreduce([y], dist.AllreduceOptions()).wait()

    def step(x):
        y = x * 2
        call(y)
        return y + 1

    def noting(code, *args, **kwargs):
        compiled.append(code.co_filename)
        return compile_frame(code, *args, **kwargs)

    call, compiled, shape = [broadcast, function, method][index], [], (11 + index,)
    compile_frame = torch._dynamo.convert_frame._compile
    torch._dynamo.reset()
    with fresh_world(), mock.patch.object(torch._dynamo.convert_frame, "_compile", noting):
        dist.all_reduce(torch.ones(1))
        allreduce, step = dist.group.WORLD.allreduce, torch.compile(step, backend="tpu")
        fast = taken()
        for seed in range(2):
            wanted = total(shape, seed) if index else values(torch.float32, shape, 2, seed)
            assert torch.equal(step(mine(shape, seed).to("tpu")).cpu(), 2 * wanted + 1)
        assert fast() == 2
    return [name for name in compiled if name.startswith(os.path.dirname(tpu_dist.__file__))]


@pytest.mark.parametrize("index", range(3))
def test_torch_compile_traces_none_of_our_code_after_a_graph_break(ranks, index):
    assert ranks.run(after_a_graph_break, index) == [[]] * 4


def on_a_subclass():
    class Thin(dist.ProcessGroup):
        def getBackendName(self):
            return "thin"

    group, x = Thin(0, 1), torch.arange(2.0)
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    dist.all_gather_single(y := torch.zeros(2), x, group=group)
    return y.tolist()


def test_a_subclass_of_process_group_inherits_torchs_methods(ranks):
    assert ranks.run(on_a_subclass) == [[0, 1]] * 4


def own_timeout(folder):
    with doomed_world(folder, timeout=600) as rank:
        options, fast = dist.AllreduceOptions(), taken()
        with pytest.raises(tpu_dist.CollectiveTimeoutError, match="1s"):
            for seconds in (300, 300, 300, 1):
                options.timeout, options.asyncOp = timedelta(seconds=seconds), False
                if seconds == 1 and rank == 3:
                    await_failure()
                dist.group.WORLD.allreduce([torch.ones(2)], options)
        return fast()


def test_a_calls_own_timeout_is_not_that_of_an_earlier_plan(ranks, tmp_path):
    assert all(count >= 2 for count in ranks.run(own_timeout, tmp_path, timeout=60))


def from_another_thread():
    with fresh_world():
        x = mine((3,)).to("tpu")
        dist.all_reduce(x.clone())
        fast = taken()
        thread = threading.Thread(target=dist.all_reduce, args=(x,))
        thread.start()
        thread.join()
        assert torch.equal(x.cpu(), total((3,)))
        dist.all_reduce(x)
        return fast()


def test_a_program_with_threads_takes_the_general_path_which_orders_them(ranks):
    assert ranks.run(from_another_thread) == [0] * 4


def new_shapes_for_ever():
    with fresh_world():
        for length in range(1, 5000):
            dist.all_reduce(torch.ones(length))
        return len(dist.group.WORLD._get_backend(torch.device("cpu")).plans)


def test_plans_take_bounded_memory(ranks):
    assert all(0 < count <= 2048 for count in ranks.run(new_shapes_for_ever))
