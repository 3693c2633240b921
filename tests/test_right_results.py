"""Training on several devices, where torch-tpu alone is wrong or fails."""

import itertools

import pytest
import torch
import torch.distributed as dist
import tpu_dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

eager_and_compiled = pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])


def drawn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def prepared(function, is_compiled):
    return torch.compile(function, fullgraph=True) if is_compiled else function


def pooled_network():
    torch.default_generator.manual_seed(1)
    network = nn.Sequential(
        nn.Conv1d(2, 4, 3, bias=False),
        nn.BatchNorm1d(4),
        nn.CELU(2.0),
        nn.AvgPool1d(2),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.Linear(4, 4),
        nn.Tanh(),
        nn.Linear(4, 4),
    )
    network[7].weight = network[5].weight
    return network


def trained_with_statistics(is_compiled):
    def loss(model, rank, step, device):
        # Two calls before one backward pass, as in a GAN's discriminator.
        batches = [drawn(3, 2, 10, seed=100 * half + 4 * step + rank) + rank for half in range(2)]
        return sum(model(batch.to(device)).sin().mean() for batch in batches)

    ours, cpus = pooled_network().to("tpu"), pooled_network()
    if is_compiled:
        ours.compile()
    parallel = DistributedDataParallel(ours, broadcast_buffers=False)
    optimizer = torch.optim.SGD([*ours.parameters(), *cpus.parameters()], 0.5)
    for step in range(3):
        optimizer.zero_grad()
        loss(parallel, dist.get_rank(), step, "tpu").backward()
        loss(cpus, dist.get_rank(), step, "cpu").backward()
        for weight in cpus.parameters():
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        optimizer.step()
    close = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}
    assert_close(ours.state_dict(), cpus.state_dict(), **close)
    assert_close(loss(parallel.eval(), 0, 9, "tpu"), loss(cpus.eval(), 0, 9, "cpu"), **close)


@eager_and_compiled
def test_normalization_pooling_and_tied_weights_train_under_ddp_as_on_the_cpu(ranks, is_compiled):
    ranks.run(trained_with_statistics, is_compiled)


def new_mesh(*shape):
    """torch cannot compile with a mesh while its cache of shardings holds an earlier one that is equal."""
    _clear_sharding_prop_cache()
    return init_device_mesh("tpu", shape)


def recomputed(is_compiled, kind):
    mesh = new_mesh(4)

    def block(x, weight):
        return (F.dropout(x, 0.5) * weight).sin() * (F.dropout(x, 0.5) * weight).cos()

    def two_blocks(x, weight, call):
        y = call(x, weight)
        if kind == "fused":
            y = y + dist._functional_collectives.all_reduce(y, "sum", dist.group.WORLD)
        return call(y, weight)

    def results(call):
        step = two_blocks if kind != "fused" else tpu_dist.spmd_safe()(two_blocks)
        step = prepared(step, is_compiled)
        x, weight = (drawn(16, 64, seed=seed).to("tpu") for seed in (1, 2))
        if kind == "sharded":
            x, weight = (distribute_tensor(each, mesh, [Shard(0)]) for each in (x, weight))
        weight.requires_grad_()
        torch.manual_seed(5 if kind == "sharded" else dist.get_rank())
        # Both forward passes come first, as in a pipeline.
        outputs = [step(x, weight, call) for _ in range(2)]
        gradients = [torch.autograd.grad(each.sum(), weight)[0] for each in outputs]
        found = [*outputs, *gradients, torch.rand(4, device="tpu")]
        return [(each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu() for each in found]

    plain = results(block)
    # The second block drops half, and the first has left half at zero, or a sixteenth after the ranks' sum.
    zeros = 0.5 + 0.5 * (1 / 16 if kind == "fused" else 0.5)
    assert not plain[0].equal(plain[1]) and abs(plain[0].eq(0).float().mean() - zeros) < 0.07
    assert_close(results(lambda *args: checkpoint(block, *args, use_reentrant=False)), plain)


@eager_and_compiled
@pytest.mark.parametrize("kind", ["plain", "sharded", "fused"])
def test_a_checkpoint_changes_no_mask_and_no_gradient(ranks, is_compiled, kind):
    ranks.run(recomputed, is_compiled, kind)


def sharded_masks(dtype):
    mesh = new_mesh(2, 2)
    whole = distribute_tensor(
        torch.ones(8, 256, dtype=dtype).to("tpu"), mesh, [Shard(0), dist.tensor.Replicate()]
    )

    def twice(x):
        first = F.dropout(x, 0.5)
        return first, F.dropout(x, 0.5), first.sum().full_tensor()

    masks = []
    for function in (twice, *[prepared(twice, True)] * 2, prepared(tpu_dist.spmd_safe()(twice), True)):
        # The second compile finds the cache that all ranks have written to.
        dist.barrier()
        torch.compiler.reset()
        torch.manual_seed(3)
        masks.append([each.to_local().tolist() for _ in range(2) for each in function(whole)[:2]])
    assert all(each == masks[0] for each in masks)
    return masks[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_shard_has_a_mask_of_its_own_and_replicas_share_theirs(ranks, dtype):
    masks = torch.tensor(ranks.run(sharded_masks, dtype))
    assert masks[0].equal(masks[1]) and masks[2].equal(masks[3]) and set(masks.unique().tolist()) == {0, 2}
    apart = masks[::2].reshape(8, -1)
    assert (torch.corrcoef(apart) - torch.eye(8)).abs().max() < 0.15


def default_subgroup():
    return dist.get_process_group_ranks(dist.new_subgroups()[0]), dist.new_subgroups(2)[0].size()


def test_the_default_subgroup_is_the_hosts_ranks(ranks):
    assert ranks.run(default_subgroup) == [([0, 1, 2, 3], 2)] * 4


def small_network():
    torch.default_generator.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def stepped(model, batch):
    model(batch).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    return model


def saved_by_fsdp1(strategy):
    from torch.distributed import fsdp

    batches = [drawn(2, 3, seed=rank) for rank in range(4)]
    model = fsdp.FullyShardedDataParallel(
        small_network().to("tpu"),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({nn.Linear}),
    )
    assert model.process_group.size() == 4
    stepped(model, batches[dist.get_rank()].to("tpu"))
    config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with model.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, config):
        saved = model.state_dict()
    wanted = stepped(small_network(), torch.cat(batches)).state_dict()
    assert_close(dict(saved), {} if dist.get_rank() else dict(wanted))


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "HYBRID_SHARD"])
def test_fsdp1_shards_over_the_host_and_saves_to_rank_0s_memory(ranks, strategy):
    ranks.run(saved_by_fsdp1, strategy)


def consolidated():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    weights = [nn.Parameter(torch.zeros(256, 256).to("tpu")) for _ in range(4)]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=0.1)
    for seed, weight in enumerate(weights):
        weight.grad = drawn(256, 256, seed=seed).to("tpu")
    optimizer.step()
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        averages = [state["exp_avg"].clone() for state in optimizer.state_dict()["state"].values()]
        assert_close(averages, [drawn(256, 256, seed=seed) / 10 for seed in range(4)])


def test_zeros_state_is_whole_once_it_is_consolidated(ranks):
    ranks.run(consolidated)


def offloaded(is_compiled):
    model, gradients = small_network(), []
    for device in ("cpu", "tpu"):
        forward = prepared(model.to(device), is_compiled and device == "tpu")
        with torch.autograd.graph.save_on_cpu(pin_memory=device == "tpu", device_type="tpu"):
            loss = forward(drawn(1 << 16, 3, seed=dist.get_rank()).to(device)).square().mean()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*gradients, rtol=1e-3, atol=1e-4, check_device=False)


@eager_and_compiled
def test_activations_that_are_saved_on_the_cpu_give_the_cpus_gradients(ranks, is_compiled):
    ranks.run(offloaded, is_compiled)


def copied_without_blocking():
    size = 1 << 22
    ways = [
        lambda x, there: x.to(there, non_blocking=True),
        lambda x, there: x.to(device=there, dtype=x.dtype, non_blocking=True),
        lambda x, there: x.to(there, x.dtype, True),
        lambda x, there: x.to(torch.empty(0, device=there), True),
        lambda x, there: torch.empty(size, device=there).copy_(x, True),
        lambda x, there: torch._foreach_copy_([torch.empty(size, device=there)], [x], True)[0],
    ]
    for value, way in enumerate(ways, 1):
        host = torch.full((size,), float(value))
        on_device = way(host, "tpu")
        host.zero_()
        assert way(on_device * 2, "cpu").eq(2 * value).all(), value
    assert (on_device * 2).type(torch.FloatTensor, non_blocking=True).eq(12).all()


def test_a_copy_that_need_not_block_is_done_with_the_hosts_memory_when_it_returns(ranks):
    ranks.run(copied_without_blocking)


def gradients_of_copies():
    def weight(device, value):
        made = nn.Parameter(torch.full((2, 3), value).to(device))
        made.grad = torch.full_like(made, 10 * value)
        return made

    for device in ("tpu", "cpu"):
        source, targets = weight("tpu", 1.0), [weight(device, 2.0), weight(device, 2.0)]
        with torch.no_grad():
            targets[0].copy_(source)
            torch._foreach_copy_(targets[1:], [source])
            copies = [source.clone(), source.to(device, copy=True), source.cpu(), source.double()]
            copies += [
                source.bfloat16(),
                source.type(torch.half),
                source.type_as(copies[-1]),
                targets[0].tpu(),
            ]
        assert all(each.eq(1).all() and each.grad.eq(20).all() for each in targets)
        assert all(each.eq(1).all() and (each.grad is None or each is targets[0]) for each in copies)
        assert torch.zeros(2, dtype=torch.float64).to(device).copy_(0.1).tolist() == [0.1, 0.1]
        assert source.float() is source.to("tpu") is source
        (source.to(device, torch.float64) * 3).sum().backward()
        assert source.grad.eq(13).all()


def test_a_copy_or_a_cast_leaves_gradients_where_they_are(ranks):
    ranks.run(gradients_of_copies)


def copies_of_lazy_views():
    values, views = torch.tensor([1 + 2j, 3 - 1j]), (torch.detach, torch.conj, torch._neg_view)
    places = ("cpu", "tpu"), ("tpu", "cpu"), ("tpu", "tpu")
    for (here, there), source, target in itertools.product(places, views, views):
        got, wanted = torch.zeros_like(values).to(there), torch.zeros_like(values)
        target(got).copy_(source(values.to(here)))
        target(wanted).copy_(source(values))
        assert got.tolist() == wanted.tolist()
    imaginary = values.to("tpu").conj().imag
    assert imaginary.tolist() == imaginary.double().tolist() == (imaginary * 1).tolist() == [-2, 1]


def test_a_copy_keeps_a_lazy_conjugation_or_negation(ranks):
    ranks.run(copies_of_lazy_views)


def planned_under(default):
    with torch.device(default):
        return sorted(tpu_dist.init_device_mesh("tpu", (4,)).mesh.tolist())


@pytest.mark.parametrize("default", ["meta", "tpu"])
def test_the_planner_gives_the_ranks_whatever_the_default_device(ranks, default):
    assert ranks.run(planned_under, default) == [[0, 1, 2, 3]] * 4
