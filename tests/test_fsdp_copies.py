"""The copies around FSDP2's collectives give the CPU's results, and cost the same at any number of ranks."""

import collections
import math
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from pool import fresh_world
from reference import values
from test_training import EVEN_HIDDEN, Net, check, quarter, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.tensor import Shard


def drawn(dtype, shape, *seed):
    return values(dtype, shape, dist.get_rank(), *seed)


def copy_out(device, size, dtypes):
    """With several types, the all-gather is of bytes."""
    shards = [drawn(dtype, (size, 2 * count), count) for count, dtype in enumerate(dtypes, 1)]
    rows = [shard.view(torch.uint8) for shard in shards] if len(set(dtypes)) > 1 else shards
    gathered = torch.cat(rows, 1).flatten().to(device)
    outputs = [torch.zeros(shard.numel(), dtype=shard.dtype).to(device) for shard in shards]

    def run():
        fsdp._copy_all_gather_outputs(gathered, [row.size(1) for row in rows], outputs, size)
        return outputs

    return run


def copy_in(device, size, dtypes):
    """The first gradient has uneven shards, and the second has none for most ranks."""
    shapes = [(size + 1, 3), (2,), (2 * size, 2, 2)]
    gradients = [drawn(dtype, shape).to(device) for dtype, shape in zip(dtypes, shapes, strict=True)]
    count = sum(size * math.ceil(shape[0] / size) * math.prod(shape[1:]) for shape in shapes)
    joined = torch.ones(count).to(device)

    def run():
        fsdp.foreach_reduce_scatter_copy_in(gradients, joined, size)
        return [joined]

    return run


def reorder_gathered(device, size, dim):
    gathered, output = (drawn(torch.float32, (size * 24,), seed).to(device) for seed in range(2))
    parameter = SimpleNamespace(
        fsdp_placement=Shard(dim),
        all_gather_outputs=[output],
        padded_sharded_param_size=torch.Size((2, 3, 4)),
        sharded_state=ShardedState.SHARDED,
    )

    def run():
        fsdp._reassemble_all_gather_outputs([(parameter, [gathered])], size)
        return [output]

    return run


def reorder_gradient(device, size, dim):
    gradients = [drawn(torch.float32, (3, 2 * size, size)).to(device)]

    def run():
        fsdp._default_reduce_scatter_input_fn([SimpleNamespace(fsdp_placement=Shard(dim))], gradients, size)
        return gradients

    return run


UNIFORM, MIXED = [torch.float32] * 3, [torch.bfloat16, torch.float32, torch.bfloat16]
COPIES = {
    "out": (copy_out, UNIFORM),
    "out-mixed": (copy_out, MIXED),
    "in": (copy_in, UNIFORM),
    "in-mixed": (copy_in, MIXED),
    "gathered-1": (reorder_gathered, 1),
    "gathered-2": (reorder_gathered, 2),
    "gradient-1": (reorder_gradient, 1),
    "gradient-2": (reorder_gradient, 2),
}


def operations(run):
    """Those of the core's module, and those that torch dispatches."""
    from tpu_dist._core import seams

    seams.modes._push_eager_mode(seams.modes.INTERNAL_DEFER_ALL)
    try:
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            results = run()
        module = seams.sync.computation_mlir(results)
    finally:
        seams.modes._pop_eager_mode()
    lowered = collections.Counter(re.findall(r"stablehlo\.\w+", module))
    assert lowered, module
    return lowered, collections.Counter(event.name for event in profile.function_events)


def copies(name):
    make, option = COPIES[name]
    with fresh_world():
        for size in (3, 64):
            for got, wanted in zip(make("tpu", size, option)(), make("cpu", size, option)(), strict=True):
                assert got.is_contiguous() and torch.equal(got.cpu(), wanted)
        assert operations(make("tpu", 8, option)) == operations(make("tpu", 2048, option))


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_right_and_does_not_grow_with_the_job(ranks, name):
    ranks.run(copies, name)


def launches_of_a_copy_out():
    counts = []
    for size in (4, 4, 64, 64):
        run = copy_out("tpu", size, UNIFORM)
        torch.accelerator.synchronize()
        before = torch.tpu._get_cache_hits() + torch.tpu._get_cache_misses()
        results = run()
        torch.accelerator.synchronize()
        counts.append(torch.tpu._get_cache_hits() + torch.tpu._get_cache_misses() - before)
    return counts, len(results)


def test_the_copy_out_is_not_a_launch_for_each_parameter(ranks):
    for counts, parameters in ranks.run(launches_of_a_copy_out):
        assert 0 < counts[1] == counts[3] < parameters, (counts, parameters)


def other_splits():
    whole = torch.arange(24.0).view(2, 3, 4)
    for dim, sizes in [(0, [1, 1]), (-1, [0, 3, 1]), (1, [3])]:
        wanted = whole.split(sizes, dim)
        fitting = [torch.zeros(part.shape[::-1]).to("tpu").permute(2, 1, 0) for part in wanted]
        for out in (fitting, [torch.empty(0, device="tpu") for _ in sizes]):
            source = whole.to("tpu")
            torch.split_with_sizes_copy(source, sizes, dim, out=out)
            source.zero_()
            assert all(torch.equal(got.cpu(), part) for got, part in zip(out, wanted, strict=True))
    with pytest.raises(RuntimeError):
        torch.split_with_sizes_copy(whole.to("tpu"), [1, 1], out=[torch.zeros(1, 3, 4).to("tpu")])


def test_a_split_fills_views_and_empty_outputs_with_copies(ranks):
    ranks.run(other_splits)


def sharded_by_columns(device):
    with fresh_world():
        model, mesh = Net(EVEN_HIDDEN).to(device), init_device_mesh(device, (4,))
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda each: Shard(int(each is model.down.weight)))
        assert model.down.weight.placements == (Shard(1),)
        check(model, train(model, device, quarter), EVEN_HIDDEN)


def test_fsdp2_trains_with_a_parameter_that_is_sharded_by_columns(ranks, device):
    ranks.run(sharded_by_columns, device)
