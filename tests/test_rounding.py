"""Floats narrower than f32 are rounded once, on every route and however the ranks share hosts."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from pool import fresh_world
from reference import FP8, is_meaningful
from test_collectives import counted
from test_groups import own_group

FACTORS = torch.tensor([0.75, -1.5, 3.0, 1.5], dtype=torch.float64)
KINDS = [
    (dtype, op)
    for op in ("SUM", "AVG", "PRODUCT", "PREMUL_SUM")
    for dtype in (torch.float16, torch.bfloat16, *FP8)
    if is_meaningful(op, dtype)
]
CALLS = ["all_reduce", "reduce_scatter_single", "reduce", "uneven", "coalesced"]
PERIOD = 211
"""A large tensor repeats after this many elements. It is a prime, so no two blocks begin alike."""


def drawn(dtype, op, size, count, on_host):
    """A row for each rank. Results fit the type and are exact in float64, but partial results are neither."""
    generator, info = torch.Generator().manual_seed(count), torch.finfo(dtype)

    def octave(low):
        """From `low` up to twice that, less a step."""
        steps = round(8 if dtype == torch.float16 else 1 / info.eps)
        return (1 + torch.randint(steps, (size, count), generator=generator).double() / steps) * low

    top = 256.0 if dtype == torch.bfloat16 else 2.0 ** (torch.tensor(info.max).log2().floor().item() - 1)
    # Two ranks' terms cancel. What is left is lost in the type itself, and on the host even in f32.
    rows = octave(info.tiny if on_host and dtype != torch.bfloat16 else max(top / 1024, info.tiny))
    large, order = octave(top)[0], torch.rand(size, count, generator=generator).argsort(0)
    if op == "PRODUCT":
        rows, pair = octave(2.0), [large, 1 / large]
    elif op == "PREMUL_SUM":
        pair = [large * 0.75 / FACTORS[order[0]], -large * 0.75 / FACTORS[order[1]]]
    else:
        pair = [large, -large]
    rows.scatter_(0, order[:2], torch.stack(pair))
    if op == "AVG":
        # The sum of these does not fit.
        rows[:, 1::3] = octave(top)[:, 1::3]
    if op != "PRODUCT" and dtype != torch.bfloat16:
        # Subnormals: in f16, around 4.8e-7.
        tiny = torch.randint(1, 16, (size, count), generator=generator).double() * info.tiny * info.eps
        rows[:, 2::3] = tiny[:, 2::3]
    return rows.to(dtype)


def reduce(call, own, op, group):
    """Gives this rank's result, and the elements that it stands for."""
    me, size, count = dist.get_rank(group), dist.get_world_size(group), len(own)
    if call == "all_reduce":
        dist.all_reduce(own, op, group)
        return own, slice(None)
    if call == "reduce":
        dist.reduce(own, op=op, group=group, group_dst=1)
        return own, slice(None) if me == 1 else None
    lens = [count - 7, 0, *[[7], [3, 4]][size - 3]] if call == "uneven" else [count // size] * size
    out, part = own.new_empty(lens[me]), slice(sum(lens[:me]), sum(lens[: me + 1]))
    if call == "uneven":
        dist.reduce_scatter(out, list(own.split(lens)), op, group)
    elif call == "coalesced":
        with dist._coalescing_manager(group):
            dist.reduce_scatter_single(own.new_empty(1), own[:size].clone(), op, group)
            dist.reduce_scatter_single(out, own, op, group)
    else:
        dist.reduce_scatter_single(out, own, op, group)
    return out, part


def check(device, group, count, on_host, shift=0):
    me, size = dist.get_rank(group), dist.get_world_size(group)
    columns = torch.arange(count) % PERIOD
    calls = itertools.islice(itertools.cycle(CALLS), shift, None)
    # The engine spoils the smallest values of this type if it cuts or joins them as floats.
    fragile = [((torch.float8_e5m2fnuz, "SUM"), call) for call in CALLS]
    for (dtype, op), call in [*zip(KINDS, calls, strict=False), *fragile]:
        rows = drawn(dtype, op, size, min(count, PERIOD), on_host)
        terms = rows.double() * (FACTORS[:size, None] if op == "PREMUL_SUM" else 1)
        exact = terms.prod(0) if op == "PRODUCT" else terms.sum(0) / (size if op == "AVG" else 1)
        is_premul = op == "PREMUL_SUM"
        how = dist._make_nccl_premul_sum(FACTORS[me].item()) if is_premul else getattr(dist.ReduceOp, op)
        got, part = reduce(call, rows[me][columns].to(device), how, group)
        if part is not None:
            wanted = exact.to(dtype).double()[columns[part]]
            assert wanted.isfinite().all()
            # The engine's own cast to fp8 rounds twice, which only a product has the digits to show.
            slack = torch.finfo(dtype).eps if (device, op) == ("tpu", "PRODUCT") and dtype in FP8 else 0
            assert torch.allclose(got.cpu().double(), wanted, rtol=slack, atol=0), (call, op, dtype, count)


def on_the_world(device):
    sent = counted("tcp_bytes")
    # Between hosts each size has its own schedule, and a device has only one.
    for shift, count in enumerate((60, 60_000, 300_000) if device == "cpu" else (60,)):
        check(device, None, count, device == "cpu", shift)
    return sent() > 0


def test_on_one_host(ranks, device):
    assert ranks.run(on_the_world, device) == [False] * 4


def test_across_hosts(two_slices, device):
    assert two_slices.run(on_the_world, device) == [True] * 4


def on_three(transfers):
    with fresh_world(TPU_DIST_TRANSFERS=transfers) as rank, warnings.catch_warnings(action="ignore"):
        group, rings, staged = own_group([[2, 0, 3], [1]]), counted("ring_calls"), counted("staged_bytes")
        if rank != 1:
            check("tpu", group, 60 if transfers == "all" else 60_000, transfers == "host")
        return rings() > 0, staged() > 0


@pytest.mark.parametrize(("pool", "transfers"), [("ranks", "all"), ("two_slices", "host")])
def test_in_a_ring_and_staged_through_hosts_of_different_sizes(request, pool, transfers):
    routes = request.getfixturevalue(pool).run(on_three, transfers)
    assert routes[0] == (transfers == "all", transfers == "host")
