"""Every collective, on both routes, against `reference`."""

import itertools
import random
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tpu_dist
from pool import fresh_world
from reference import (
    COMPLEX,
    DTYPES,
    LAYOUTS,
    MOVING,
    OPS,
    REDUCING,
    Case,
    bits,
    is_meaningful,
    reduce_op,
    reduced,
    values,
)


def counted(name):
    """Gives a function that says how much a counter has grown."""
    before = tpu_dist.stats()[name]
    return lambda: tpu_dist.stats()[name] - before


def check_cases(device, cases):
    on_device, on_host = counted("device_calls"), counted("host_calls")
    for case in cases:
        case.check(device)
    return on_device(), on_host()


def assert_route(ranks, device, cases):
    expected = (len(cases), 0) if device == "tpu" else (0, len(cases))
    assert ranks.run(check_cases, device, cases) == [expected] * 4


@pytest.mark.parametrize("name", REDUCING + MOVING)
def test_layouts_and_uneven_parts(ranks, device, name):
    cases = [Case(name, layout=layout, asynchronous=layout == "offset") for layout in LAYOUTS]
    assert_route(ranks, device, [*cases, Case(name, shape=()), Case(name, uneven=True), Case(name, root=3)])


@pytest.mark.parametrize("op", OPS)
def test_every_reduce_op_on_every_dtype(ranks, device, op):
    # torch itself refuses some of these for complex tensors, though they have a meaning.
    dtypes = [
        dtype for dtype in DTYPES if is_meaningful(op, dtype) and (dtype not in COMPLEX or op != "PREMUL_SUM")
    ]
    names = itertools.cycle(["all_reduce", "reduce_scatter_single"])
    assert_route(
        ranks, device, [Case(name, dtype, (5,), op) for dtype, name in zip(dtypes, names, strict=False)]
    )


def test_moves_keep_the_bits_of_every_dtype(ranks, device):
    names = itertools.cycle(["broadcast", "all_gather_single", "all_to_all_single", "scatter"])
    cases = [Case(next(names), dtype, (1024,)) for dtype in [*DTYPES, torch.float8_e8m0fnu] for _ in range(2)]
    cases += [Case(name, torch.bfloat16, (2, 1024), uneven=True) for name in MOVING]
    small = [dtype for dtype in DTYPES if dtype.is_floating_point and dtype.itemsize <= 2]
    cases += [Case(next(names), dtype, (1024,), layout="strided") for dtype in small]
    assert_route(ranks, device, cases)


def random_cases(seed, count):
    rng = random.Random(seed)
    partitions = [[[0, 1, 2, 3]], [[3, 1, 0, 2]], [[0, 2], [1, 3]], [[1, 0], [2, 3]], [[0], [3, 1, 2]]]
    groups = []
    for partition in partitions:
        made = [dist.new_group(members, sort_ranks=False) for members in partition]
        groups += [
            group for group, members in zip(made, partition, strict=True) if dist.get_rank() in members
        ]
    for _ in range(count):
        name, dtype = rng.choice(REDUCING + MOVING), rng.choice(DTYPES)
        op = rng.choice(
            [op for op in OPS if is_meaningful(op, dtype) and (dtype not in COMPLEX or op == "SUM")]
        )
        shape = tuple(rng.choice([0, 1, 2, 3, 5, 5, 17]) for _ in range(rng.randint(1, 3)))
        case = Case(
            name,
            dtype,
            shape,
            op,
            rng.choice(LAYOUTS),
            rng.randrange(4),
            rng.random() < 0.4,
            rng.random() < 0.5,
        )
        group = rng.choice(groups)
        with warnings.catch_warnings(action="ignore"):
            case.check("cpu", group)
            case.check("tpu", group)
    for group in groups:
        dist.destroy_process_group(group)


def test_random_calls_agree_with_the_reference_on_both_routes(ranks):
    ranks.run(random_cases, 1, 60)


def test_random_calls_across_two_slices(two_slices):
    two_slices.run(random_cases, 2, 30)


def extremes(device):
    """Gives the bytes that went to other hosts."""
    rank, sent = dist.get_rank(), counted("tcp_bytes")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64):
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        # Between hosts, a large tensor has another schedule.
        for pairs in (1, 50_000):
            tensor = torch.tensor([info.max, info.min], dtype=dtype).repeat(pairs)
            average = tensor.to(device, copy=True)
            dist.all_reduce(average, dist.ReduceOp.AVG)
            assert torch.equal(average.cpu(), tensor), (dtype, pairs)
    # Each small term would vanish if it were added to 256 in bf16.
    total = torch.tensor([256.0 if rank == 0 else 0.75], dtype=torch.bfloat16).to(device)
    dist.all_reduce(total)
    assert total.item() == 258
    special = torch.tensor([-0.0, float("nan"), float("-inf")])
    copy = (special if rank == 2 else torch.ones(3)).to(device, copy=True)
    dist.broadcast(copy, 2)
    assert torch.equal(bits(copy), bits(special))
    largest = torch.tensor([float("nan") if rank == 1 else rank]).float().to(device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    assert largest.cpu().isnan().all()
    return sent()


def test_extreme_values(ranks, device):
    ranks.run(extremes, device)


def test_extreme_values_across_slices(two_slices, device):
    assert all(two_slices.run(extremes, device))


def large_sums():
    results = []
    for count in (8191, 100_003, 3_000_017):
        tensors = [torch.randn(count, generator=torch.Generator().manual_seed(rank)) for rank in range(4)]
        own = tensors[dist.get_rank()].clone()
        dist.all_reduce(own)
        results.append(torch.equal(own, tensors[0] + tensors[1] + tensors[2] + tensors[3]))
    return results


def test_sums_are_taken_in_rank_order_at_every_size(ranks):
    assert ranks.run(large_sums) == [[True] * 3] * 4


def beyond_two_gib():
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        pattern = values(torch.uint8, (251,), dist.get_rank())
        tensor = pattern.repeat(2**31 // 251 + 1000)
        dist.all_reduce(tensor, group=pair)
        wanted = reduced("SUM", [values(torch.uint8, (251,), rank) for rank in range(2)])
        assert all(torch.equal(rows, wanted.expand_as(rows)) for rows in tensor.view(-1, 251).split(1 << 18))
        dist.destroy_process_group(pair)


def test_a_tensor_over_two_gib(ranks):
    ranks.run(beyond_two_gib)


def aliased(device):
    rank = dist.get_rank()
    every = [values(torch.float32, (8,), sender) for sender in range(4)]

    whole = every[rank].to(device, copy=True)
    dist.all_gather_single(whole, whole[2 * rank : 2 * rank + 2])
    assert torch.equal(
        whole.cpu(), torch.cat([every[sender][2 * sender : 2 * sender + 2] for sender in range(4)])
    )

    whole = every[rank].to(device, copy=True)
    dist.all_gather_single(whole, whole[1:3])
    assert torch.equal(whole.cpu(), torch.cat([tensor[1:3] for tensor in every]))

    whole = every[rank].to(device, copy=True)
    dist.reduce_scatter_single(whole[3:5], whole)
    assert torch.equal(whole.cpu()[3:5], sum(every)[2 * rank : 2 * rank + 2])

    whole = every[rank].to(device, copy=True)
    dist.all_to_all_single(whole, whole)
    assert torch.equal(whole.cpu(), torch.cat([tensor[2 * rank : 2 * rank + 2] for tensor in every]))


def test_an_input_may_be_a_view_of_the_output(ranks, device):
    ranks.run(aliased, device)


def odd_host_memory():
    rank = dist.get_rank()
    unaligned = torch.frombuffer(bytearray(4 * 100 + 1), dtype=torch.float32, offset=1)
    unaligned.copy_(values(torch.float32, (100,), rank))
    dist.all_reduce(unaligned)
    assert torch.equal(unaligned.clone(), sum(values(torch.float32, (100,), sender) for sender in range(4)))

    gathered = torch.empty(4, dtype=torch.complex64)
    dist.group.WORLD.all_gather_single(gathered, torch.tensor([rank * 1j]).conj()).wait()
    assert gathered.tolist() == [0, -1j, -2j, -3j]

    weights = torch.full((2, 2), float(rank), requires_grad=True)
    dist.all_reduce(weights.t())
    assert weights.tolist() == [[6, 6], [6, 6]]


def test_unaligned_conjugated_and_leaf_tensors(ranks):
    ranks.run(odd_host_memory)


def coalesced(device):
    rank, modules = dist.get_rank(), counted("modules_compiled")
    kinds = [(torch.float32, (3, 5)), (torch.float32, ()), (torch.float32, (0,)), (torch.float32, (7,))]
    every = [
        [values(dtype, shape, sender, index) for sender in range(4)]
        for index, (dtype, shape) in enumerate(kinds)
    ]

    tensors = [column[rank].to(device, copy=True) for column in every]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert all(torch.equal(tensor.cpu(), sum(column)) for tensor, column in zip(tensors, every, strict=True))

    gathered = [torch.empty(4 * column[0].numel(), device=device) for column in every]
    with dist._coalescing_manager(device=torch.device(device)):
        for output, column in zip(gathered, every, strict=True):
            dist.all_gather_single(output, column[rank].to(device))
    assert all(
        torch.equal(output.cpu(), torch.stack(column).flatten())
        for output, column in zip(gathered, every, strict=True)
    )

    parts = functional.reduce_scatter_tensor_coalesced(gathered[:2], "sum", [0, 0], dist.group.WORLD)
    assert all(
        torch.equal(part.cpu(), 4 * column[rank].flatten())
        for part, column in zip(parts, every, strict=False)
    )

    lists = [[torch.empty_like(tensor) for tensor in tensors] for _ in range(4)]
    with warnings.catch_warnings(action="ignore"):
        dist.all_gather_coalesced(lists, [column[rank].to(device) for column in every])
    assert all(
        torch.equal(lists[sender][index].cpu(), every[index][sender])
        for sender in range(4)
        for index in range(4)
    )
    return modules()


def test_coalesced_calls_share_a_module(ranks, device):
    assert ranks.run(coalesced, device) == [3 if device == "tpu" else 0] * 4


def experts(device, steps, on_pairs):
    group = dist.new_subgroups(2)[0] if on_pairs else None
    me, size = dist.get_rank(group), dist.get_world_size(group)
    dist.barrier()
    modules, on_device, store = (
        counted("modules_compiled"),
        counted("device_calls"),
        dist.distributed_c10d._get_default_store(),
    )
    keys = store.num_keys()
    for step in range(steps):
        seed = torch.Generator().manual_seed(step * 2 + (dist.get_rank() // 2 if on_pairs else 0))
        rows = torch.randint(1 + step % 6, (size, size), generator=seed) * 2
        rows[0, 0] += 1
        tokens = [values(torch.float32, (int(rows[sender].sum()), 3), sender, step) for sender in range(size)]
        output = torch.empty(int(rows[:, me].sum()), 3, device=device)
        dist.all_to_all_single(
            output, tokens[me].to(device), rows[:, me].tolist(), rows[me].tolist(), group=group
        )
        assert torch.equal(
            output.cpu(),
            torch.cat([tokens[sender].split(rows[sender].tolist())[me] for sender in range(size)]),
        )
    assert store.num_keys() == keys
    return modules(), on_device()


def test_splits_that_change_every_step_compile_few_modules(ranks, device):
    for modules, on_device in ranks.run(experts, device, 200, False):
        assert modules <= 20
        assert on_device >= 200 if device == "tpu" else on_device == 0


def test_siblings_with_different_splits_share_a_bucket(ranks):
    assert all(on_device >= 12 for _, on_device in ranks.run(experts, "tpu", 12, True))


def messages(device):
    rank = dist.get_rank()
    after, before = (rank + 1) % 4, (rank - 1) % 4

    def letter(sender, tag, count=6):
        return values(torch.float32, (count,), sender, tag)

    # Everyone sends first, more than a socket holds, and receives in the other order.
    for tag in (1, 2):
        dist.send(letter(rank, tag, 1 << 20).to(device), after, tag=tag)
    for tag in (2, 1):
        received = torch.empty(1 << 20, device=device)
        assert dist.recv(received, before, tag=tag) == before
        assert torch.equal(received.cpu(), letter(before, tag, 1 << 20))

    matrix = torch.zeros(6, 2, device=device)
    batch = [
        dist.P2POp(dist.irecv, matrix[:, 1], before),
        dist.P2POp(dist.isend, letter(rank, 3).to(device), after),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(matrix.cpu(), torch.stack([torch.zeros(6), letter(before, 3)], 1))

    if rank == 0:
        senders, received = [], torch.empty(6, device=device)
        for _ in range(3):
            senders.append(dist.recv(received, tag=4))
            assert torch.equal(received.cpu(), letter(senders[-1], 4))
        assert sorted(senders) == [1, 2, 3]
    else:
        dist.isend(letter(rank, 4).to(device), 0, tag=4).wait()


def test_send_and_recv(ranks, device):
    ranks.run(messages, device)


def objects_and_barriers():
    rank, gathered, scattered = dist.get_rank(), [None] * 4, [None]
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * sender} for sender in range(4)]
    dist.scatter_object_list(scattered, [(index,) * index for index in range(4)], src=2)
    assert scattered == [(rank,) * rank]
    dist.monitored_barrier()
    times = []
    for device in ("cpu", "tpu"):
        dist.all_reduce(torch.ones(1, device=device))
        on_device = counted("device_calls")
        time.sleep(0.3 * (rank == 3))
        entered = time.monotonic()
        dist.barrier()
        times.append((entered, time.monotonic()))
        assert on_device() == (device == "tpu")
    return times


def test_objects_and_barriers(ranks):
    for times in zip(*ranks.run(objects_and_barriers), strict=True):
        assert max(entered for entered, _ in times) < min(left for _, left in times)


def work_handles(device):
    rank, tensors = (
        dist.get_rank(),
        [values(torch.float32, (50,), dist.get_rank(), index).to(device) for index in range(8)],
    )
    dist.all_reduce(tensors[0].clone())
    time.sleep(0.5 * (rank == 0))
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    assert rank == 0 or not works[0].is_completed()
    doubled = works[3].get_future().then(lambda future: future.value()[0] * 2)
    deadline = time.monotonic() + 60
    while not works[-1].is_completed():
        assert time.monotonic() < deadline
    assert works[2].wait(timedelta(seconds=60))
    sums = [sum(values(torch.float32, (50,), sender, index) for sender in range(4)) for index in range(8)]
    assert all(torch.equal(tensor.cpu(), total) for tensor, total in zip(tensors, sums, strict=True))
    assert torch.equal(doubled.wait().cpu(), 2 * sums[3])
    assert torch.equal(works[5].result()[0].cpu(), sums[5])


def test_asynchronous_work_finishes_in_order_without_a_wait(ranks, device):
    ranks.run(work_handles, device)


def gradients(device):
    rank = dist.get_rank()
    own = values(torch.float32, (2, 3), rank).to(device).requires_grad_()
    gathered = functional.all_gather_tensor_autograd(own, 0, dist.group.WORLD)
    (gathered * values(torch.float32, (8, 3), rank, 1).to(device)).sum().backward()
    assert torch.equal(
        own.grad.cpu(), sum(values(torch.float32, (8, 3), sender, 1) for sender in range(4)).chunk(4)[rank]
    )


def test_functional_collectives_have_gradients(ranks, device):
    ranks.run(gradients, device)


def wrong_arguments(device):
    def tensor(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype).to(device)

    world, output = dist.group.WORLD, tensor(8)
    wrong = {
        "list has 3 tensors, but needs 4": lambda: dist.all_gather([tensor(2)] * 3, tensor(2)),
        "does not fit": lambda: dist.all_gather_single(output, tensor(3)),
        "does not divide": lambda: dist.reduce_scatter_single(tensor(2), tensor(7)),
        "do not add up": lambda: dist.all_to_all_single(output, tensor(8), [2] * 4, [2, 2, 2, 1]),
        "negative": lambda: dist.all_to_all_single(output, tensor(8), [2] * 4, [5, 2, 2, -1]),
        "one dtype": lambda: world.all_gather_single(output, tensor(2, dtype=torch.int32)),
        "root, 4, is outside": lambda: dist.broadcast(output, group_src=4),
        "root, -1, is outside": lambda: dist.reduce(output, group_dst=-1),
        "rank 9 is outside": lambda: dist.send(output, group_dst=9),
        "(?i)sparse": lambda: dist.all_reduce(torch.eye(2).to_sparse()),
        "all on cpu or all on tpu": lambda: dist.all_gather_single(
            torch.ones(8, device="tpu"), torch.ones(2)
        ),
    }
    # Only one rank goes wrong, so that the next call shows that nothing was sent.
    if dist.get_rank() == 1:
        for message, call in wrong.items():
            with pytest.raises((ValueError, RuntimeError), match=message):
                call()
        for op, dtype in itertools.product(OPS, [torch.bool, torch.int32, torch.float32, torch.complex64]):
            one, four = tensor(1, dtype=dtype), tensor(4, dtype=dtype)
            calls = [
                (dist.all_reduce, one),
                (dist.reduce, one, 0),
                (dist.reduce_scatter_single, one, four),
                (dist.reduce_scatter, one, [one] * 4),
            ]
            for function, *arguments in [] if is_meaningful(op, dtype) else calls:
                with pytest.raises(ValueError, match=op):
                    function(*arguments, op=reduce_op(op, 0))
    dist.all_reduce(output)
    assert output.cpu().tolist() == [4] * 8


def test_wrong_arguments_raise_before_anything_is_sent(ranks, device):
    ranks.run(wrong_arguments, device)


def profiled(device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(5, device=device))
    return [event.name for event in profile.events() if event.name.startswith("tpu_dist")]


def test_calls_show_in_the_profiler(ranks, device):
    route = "device" if device == "tpu" else "host"
    assert ranks.run(profiled, device)[0] == [
        f"tpu_dist:all_reduce group=default_pg ranks=4 bytes=20 route={route}"
    ]


def the_cores_own_group():
    with fresh_world(backend="tpu"):
        for name in ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single"):
            Case(name).check("tpu")
        assert dist.get_backend() == "tpu"


def test_the_cores_own_group_runs_on_the_virtual_slice(ranks):
    ranks.run(the_cores_own_group)


def busy_python():
    rank, tensor = dist.get_rank(), values(torch.float32, (1 << 20,), dist.get_rank())
    total = sum(values(torch.float32, (1 << 20,), sender) for sender in range(4))
    last, wanted = tensor.numpy()[-1:], total[-1].item()
    assert last[0] != wanted
    time.sleep(0.2 * (rank == 0))
    interval, deadline = sys.getswitchinterval(), time.monotonic() + 30
    work = dist.all_reduce(tensor, async_op=True)
    # This thread now keeps the GIL for as long as it runs.
    sys.setswitchinterval(1000)
    try:
        while last[0] != wanted:
            assert time.monotonic() < deadline
    finally:
        sys.setswitchinterval(interval)
    work.wait()
    assert torch.equal(tensor, total)


def test_an_asynchronous_call_finishes_while_python_is_busy(ranks):
    ranks.run(busy_python)


def odd_tensors(device):
    row = values(torch.float32, (1, 3), dist.get_rank()).to(device).expand(2, 3)
    tensor = row if dist.get_rank() == 0 else row.contiguous()
    dist.broadcast(tensor, 0)
    assert torch.equal(tensor.cpu(), values(torch.float32, (1, 3), 0).expand(2, 3))
    freed = torch.empty(4, device=device)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage was freed"):
        dist.all_gather_single(freed, torch.ones(1, device=device))


def test_a_root_may_be_expanded_and_freed_storage_is_refused(ranks, device):
    ranks.run(odd_tensors, device)
