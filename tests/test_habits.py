"""What programs written for GPUs do without thinking, each against the CPU."""

import copy
import io
import os
import pickle
import uuid
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from pool import fresh_world
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def local_rank():
    return int(os.environ["LOCAL_RANK"])


def drawn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tied_model():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


def train(model, optimizer, batch_of):
    for step in range(2):
        optimizer.zero_grad()
        model(batch_of(step)).square().mean().backward()
        optimizer.step()


def on_one_process():
    """The output of the model once it has been trained on all ranks' batches."""
    model = tied_model()
    batch_of = lambda step: torch.cat([drawn(3, 8, seed=4 * step + rank) for rank in range(4)])  # noqa: E731
    train(model, torch.optim.SGD(model.parameters(), 0.5, 0.9), batch_of)
    return model(drawn(2, 8, seed=99))


def wrapped(kind):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model, index = tied_model(), local_rank()
    if kind == "ddp":
        optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9)
        model = DistributedDataParallel(model.to(index), device_ids=[index], output_device=f"tpu:{index}")
    else:
        model = fully_shard(model) if kind == "fsdp2" else FullyShardedDataParallel(model, device_id=index)
        optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9)
    assert {weight.device.type for weight in model.parameters()} == {"tpu"}
    # The wrappers move their inputs.
    train(model, optimizer, lambda step: drawn(3, 8, seed=4 * step + dist.get_rank()))
    assert_close(model(drawn(2, 8, seed=99).to(index)).cpu(), on_one_process())


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_a_cpu_model_with_tied_weights_trains_on_the_device_of_its_local_rank(ranks, kind):
    ranks.run(wrapped, kind)


def moved_twice():
    model = tied_model()
    weight = model[0].weight
    model(drawn(2, 8, seed=0)).sum().backward()
    before = weight.detach().clone(), weight.grad.clone()
    model.to("tpu")
    assert model[2].weight is weight and (weight.device.type, weight.grad.device.type) == ("tpu", "tpu")
    model.double().cpu()
    assert model[0].weight is weight
    assert_close((weight.detach(), weight.grad), tuple(each.double() for each in before), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(2).to_sparse().data = torch.ones(2).to("tpu")


def test_moving_a_model_keeps_its_parameters_and_their_gradients(ranks):
    ranks.run(moved_twice)


def chosen_by_index():
    index, own = local_rank(), torch.device("tpu", 0)
    for device in (index, f"tpu:{index}", torch.device("tpu", index)):
        torch.accelerator.set_device_index(device)
        torch.tpu.set_device(device)
        assert torch.accelerator.current_stream(device).device == own
    with torch.accelerator.device_index(index):
        assert torch.accelerator.current_device_index() == 0
    with torch.random.fork_rng(devices=[index], device_type="tpu"):
        first = torch.rand(4, device=index).tolist()
    assert torch.rand(4, device=index).tolist() == first
    shift = torch.compile(lambda x: x + torch.arange(2, device=f"tpu:{index}"), fullgraph=True)
    assert shift(torch.tensor([5, index]).to(index)).tolist() == [5, index + 1]
    other = index % 3 + 1
    for choose in (torch.accelerator.set_device_index, torch.tpu.set_device):
        with pytest.raises(
            ValueError, match=f"tpu:{other} is not this process's device.*LOCAL_RANK is {index}"
        ):
            choose(other)


def test_the_local_rank_is_this_processs_device_and_another_ranks_is_refused(ranks):
    ranks.run(chosen_by_index)


def already_there():
    index = local_rank()
    x = torch.tensor([index + 1.0]).to("tpu")
    for device in (index, f"tpu:{index}", torch.device("tpu", index)):
        with torch.inference_mode():
            assert x.to(device) is x.to(device=device) is x.to(device, torch.float32) is x
        assert x.to(device, copy=True) is not x and x.to(device, torch.int32).dtype == torch.int32
    dist.all_reduce(x.to(index))
    torch.compile(lambda x: x.to(f"tpu:{index}").mul_(2), fullgraph=True)(x)
    assert x.item() == 20
    lazy = nn.LazyLinear(2).to(index)
    assert lazy(x).device == x.device


def test_moving_a_tensor_to_the_local_rank_does_not_copy_it(ranks):
    ranks.run(already_there)


def recomputed(use_reentrant):
    x = torch.ones(64).to("tpu").requires_grad_()
    y = checkpoint(lambda x: nn.functional.dropout(x).square(), x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4} and x.grad.tolist() == (2 * y).tolist()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_dropout_again(ranks, use_reentrant):
    ranks.run(recomputed, use_reentrant)


def compiled_in_a_mode():
    def summed(x):
        return funcol.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

    own = torch.tensor([dist.get_rank() + 1.0]).to("tpu")
    for mode in ("reduce-overhead", "max-autotune"):
        assert torch.compile(summed, mode=mode, fullgraph=True)(own).item() == 21
    with pytest.raises(RuntimeError, match="fastest"):
        torch.compile(summed, mode="fastest")(own)


def test_inductors_modes_are_taken_and_an_unknown_one_is_refused(ranks):
    ranks.run(compiled_in_a_mode)


class Tagged(torch.Tensor):
    pass


def with_replaced_methods():
    def cast(x):
        return (x * 2).float().to("tpu").type_as(x) + 1

    x = torch.ones(2, dtype=torch.bfloat16).to("tpu")
    with torch.device("tpu"):
        assert torch.compile(cast, fullgraph=True)(x).tolist() == [3, 3]
    assert torch.compile(cast, backend="eager", fullgraph=True)(x.as_subclass(Tagged)).tolist() == [3, 3]
    assert pickle.loads(pickle.dumps(torch.Tensor.cpu)) is torch.Tensor.cpu
    assert torch.vmap(lambda row: row.to("tpu", non_blocking=True))(torch.ones(2, 1)).tolist() == [[1], [1]]
    pooled = torch.func.jvp(lambda x: nn.functional.avg_pool1d(x[None], 2), (x,), (x * 3,))
    assert [each.item() for each in pooled] == [1, 3]


def test_replaced_methods_and_kernels_work_with_modes_subclasses_and_transforms(ranks):
    ranks.run(with_replaced_methods)


def loaded():
    index, saved = local_rank(), io.BytesIO()
    tensor = drawn(3, 2, seed=index)
    torch.save([tensor, tensor.to("tpu").t()], saved)
    for where in (
        f"tpu:{index}",
        torch.device("tpu", index),
        {"cpu": f"tpu:{index}", "tpu:0": f"tpu:{index}"},
        lambda storage, _: storage.to(device=f"tpu:{index}"),
    ):
        back = torch.load(io.BytesIO(saved.getvalue()), map_location=where)
        assert {each.device for each in back} == {torch.device("tpu", 0)}
        assert [each.tolist() for each in back] == [tensor.tolist(), tensor.t().tolist()]


def test_map_location_takes_the_local_rank(ranks):
    ranks.run(loaded)


def loaded_by_safetensors(folder):
    import safetensors.torch

    index = local_rank()
    tensor, file = drawn(3, 2, seed=index), folder / f"{index}.safetensors"
    safetensors.torch.save_file({"weight": tensor}, file)
    for where in ("tpu", f"tpu:{index}", index):
        back = safetensors.torch.load_file(file, device=where)["weight"]
        assert back.device == torch.device("tpu", 0) and back.tolist() == tensor.tolist()


def test_safetensors_loads_a_file_onto_the_local_rank(ranks, tmp_path):
    ranks.run(loaded_by_safetensors, tmp_path)


def bound_to(spell):
    with fresh_world():
        pass
    index = local_rank()
    device = index if spell == "index" else torch.device("tpu", index)
    dist.init_process_group(device_id=device)
    try:
        pair, on_device = (
            dist.new_group([0, 3], device_id=torch.device("tpu", index)),
            torch.tensor([index + 1.0]).to(device),
        )
        dist.barrier(device_ids=[index])
        if index in (0, 3):
            dist.all_reduce(on_device, group=pair)
        assert on_device.item() == (5 if index in (0, 3) else index + 1)
        if spell == "index":
            side, on_host = dist.new_group(backend="gloo"), torch.tensor([index])
            dist.barrier(side)
            dist.all_reduce(on_host, group=side)
            assert on_host.item() == 6
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("spell", ["index", "device"])
def test_a_group_is_bound_to_the_local_rank_and_has_gloo_groups_beside_it(ranks, spell):
    ranks.run(bound_to, spell)


def normalised(shape, dtype, options, rows):
    rank = dist.get_rank()
    whole, weights = drawn(sum(rows), *shape, seed=1) * 2 + 3, drawn(sum(rows), *shape, seed=2)
    whole = whole.to(dtype).float()
    plain = (nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(shape[0], **options)
    for seed, parameter in enumerate(plain.parameters()):
        parameter.data = drawn(shape[0], seed=seed)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to("tpu")
    x = whole.split(rows)[rank].to("tpu", dtype).requires_grad_()
    y, wanted = synced(x), plain(whole.requires_grad_())
    (y * weights.split(rows)[rank].to("tpu")).sum().backward()
    (wanted * weights).sum().backward()
    close = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-5}
    assert y.dtype == dtype
    assert_close(y.cpu().float(), wanted.split(rows)[rank], **close)
    if rows[rank]:
        assert_close(x.grad.cpu().float(), whole.grad.split(rows)[rank], **close)
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        total = torch.zeros(shape[0]) if ours.grad is None else ours.grad.cpu()
        dist.all_reduce(total)
        assert_close(total, theirs.grad, **close | {"atol": 5 * close["atol"]})
    assert_close([each.cpu() for each in synced.buffers()], list(plain.buffers()), **close)


@pytest.mark.parametrize(
    "case",
    [
        ((3,), torch.float32, {}, [1, 4, 2, 3]),
        ((3, 2, 5), torch.bfloat16, {"momentum": None}, [2, 2, 2, 2]),
        ((3,), torch.float32, {"affine": False, "track_running_stats": False}, [3, 0, 2, 3]),
    ],
)
def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(ranks, case):
    ranks.run(normalised, *case)


def scaled(device):
    weight = nn.Parameter(drawn(4, seed=dist.get_rank()).to(device))
    optimizer = torch.optim.SGD([weight], 0.1)
    scaler, history = torch.amp.GradScaler(device, 1024.0, growth_interval=2), []
    for factor in (1, 2, 3, torch.inf, 4, torch.nan, 5, 6):
        optimizer.zero_grad()
        scaler.scale((weight.square() * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append([scaler.get_scale(), *weight.tolist()])
    return history


def test_grad_scaler_grows_and_skips_as_on_the_cpu(ranks):
    on_device = ranks.run(scaled, "tpu")
    assert [scale for scale, *_ in on_device[0]] == [1024, 2048, 2048, 1024, 1024, 512, 512, 1024]
    assert_close(on_device, ranks.run(scaled, "cpu"), rtol=1e-6, atol=1e-6)


def mixed_products():
    left, right = (drawn(*shape, seed=seed).bfloat16() for seed, shape in enumerate([(3, 16), (16, 5)]))
    base, product = drawn(3, 5, seed=dist.get_rank()), left.float() @ right.float()
    operands, total = (left.to("tpu"), right.to("tpu")), base.to("tpu")
    row = torch.addmm(total[0], *operands, out_dtype=torch.float32, beta=2, alpha=3)
    assert_close(row.cpu(), 2 * base[0] + 3 * product)
    assert_close(torch.addmm(total / 0, *operands, out_dtype=torch.float32, beta=0).cpu(), product)
    torch.addmm(total, *operands, out_dtype=torch.float32, out=total)
    assert_close(total.cpu(), base + product)


def test_addmm_accumulates_bf16_products_in_float32(ranks):
    ranks.run(mixed_products)


def sampled(dtype):
    def noise(like):
        return torch.empty_like(like).exponential_(2)

    only = torch.zeros(32000, dtype=dtype).index_fill(0, torch.tensor(31000 + dist.get_rank()), 1).to("tpu")
    for draw in (noise, torch.compile(noise, fullgraph=True)):
        first, second = draw(only), draw(only)
        assert (only / first).argmax().item() == 31000 + dist.get_rank()
        assert first.dtype == dtype and not first.equal(second)
        assert first.float().mean().item() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sampling_by_exponential_noise_never_picks_an_impossible_token(ranks, dtype):
    ranks.run(sampled, dtype)


def cache_hits():
    from torch._dynamo.utils import counters
    from tpu_dist._patches import kernels

    hits, ours = [], kernels.REVISION
    for revision in (ours, ours, uuid.uuid4().int):
        torch.compiler.reset()
        before = counters["aot_autograd"]["autograd_cache_hit"]
        with mock.patch.object(kernels, "REVISION", revision):
            torch.compile(lambda x: x.sin() + 17)(torch.ones(3).to("tpu"))
        hits.append(counters["aot_autograd"]["autograd_cache_hit"] - before)
    return hits[1:]


def test_a_graph_that_was_cached_with_other_kernels_is_compiled_again(ranks):
    assert ranks.run(cache_hits) == [[1, 0]] * 4


def without_data():
    storage = torch._C._construct_storage_from_data_pointer(0, torch.device("tpu", 0), 24)
    tensor = torch.empty(0, device="tpu").set_(storage, 0, (2, 3), (3, 1))
    assert tensor.shape == (2, 3)
    with pytest.raises(RuntimeError, match="has no data"):
        tensor + 1
    source = torch.arange(6.0).to("tpu")
    assert torch.empty(0, device="tpu").set_(source.untyped_storage(), 1, (2,), (3,)).tolist() == [1, 4]


def test_a_tensor_with_a_null_storage_is_an_error_to_use_and_no_abort(ranks):
    ranks.run(without_data)


def gradient_with_saved_regions(device):
    import torch_remat as remat

    def block(x):
        # The second pass skips both regions, and takes these views of a result that it does not have.
        heads = remat.region(torch.sin, "first", recompute=False)(x.tanh()).view(2, 3, 2).transpose(0, 1)
        return remat.region(torch.cos, "second", recompute=False)(heads)

    x = drawn(2, 6, seed=dist.get_rank()).to(device).requires_grad_()
    remat.checkpoint()(block)(x).sum().backward()
    return x.grad.tolist()


def test_torch_remat_skips_a_saved_result_of_which_the_model_takes_a_view(ranks):
    on_device, on_the_cpu = (ranks.run(gradient_with_saved_regions, device) for device in ("tpu", "cpu"))
    assert_close(on_device, on_the_cpu, rtol=1e-5, atol=1e-6)


def warnings_about_grad():
    from tpu_dist._patches import gradients

    layer, x = torch.nn.Linear(4, 3).to("tpu"), torch.ones(2, 4, device="tpu")

    def count(step, is_filtered=True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            if is_filtered:
                gradients.ignore_own_reads_of_grad()
            step()
        return sum(".grad attribute" in str(warning.message) for warning in caught)

    def mixed_loss():
        with torch.autocast("tpu", dtype=torch.bfloat16):
            torch.nn.functional.cross_entropy(layer(x), torch.tensor([0, 2]).to("tpu")).item()

    return count(mixed_loss, is_filtered=False) > 0, count(mixed_loss), count(lambda: layer(x).grad)


def test_only_the_programs_own_read_of_a_grad_that_is_never_set_warns(ranks):
    assert ranks.run(warnings_about_grad) == [(True, 0, 1)] * 4


def warnings_of_a_mixed_step():
    layer, x = nn.Linear(4, 3).to("tpu"), torch.ones(2, 4, device="tpu")
    # Under the filters that the process has.
    with warnings.catch_warnings(record=True) as caught, torch.autocast("tpu", dtype=torch.bfloat16):
        nn.functional.cross_entropy(layer(x), torch.tensor([0, 2]).to("tpu")).item()
    return [str(warning.message) for warning in caught]


def test_a_step_in_mixed_precision_does_not_warn(ranks):
    assert ranks.run(warnings_of_a_mixed_step) == [[]] * 4
