"""`TORCH_DIST_NAN_CHECK=1`: every rank learns which one had the NaN, and no device is left in a launch."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pool import fresh_world
from reference import FP8, MOVING, REDUCING, Case, values
from test_faults import doomed_world
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

NAN = float("nan")


def device_still_works(device):
    with fresh_world():
        Case("all_reduce").check(device)


def trains(folder, device, wrapper):
    torch.manual_seed(0)
    alone = nn.Linear(4, 8)
    with doomed_world(folder, TORCH_DIST_NAN_CHECK="1") as rank:
        model = copy.deepcopy(alone).to(device)
        mesh = dist.init_device_mesh(device, (4,))
        parallel = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model, mesh=mesh)
        for step in range(3):
            batch = values(torch.float32, (4, 2, 4), step)
            parallel(batch[rank].to(device)).square().mean().backward()
            alone(batch).square().mean().backward()
        gradient = model.weight.grad if wrapper == "ddp" else model.weight.grad.full_tensor()
        torch.testing.assert_close(gradient.cpu(), alone.weight.grad)
        batch[2, 1, 3] = NAN
        call = "all_reduce" if wrapper == "ddp" else "reduce_scatter"
        with pytest.raises(RuntimeError, match=f"rank 2 has a NaN in its input to {call}"):
            parallel(batch[rank].to(device)).square().mean().backward()
    device_still_works(device)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_training_stops_on_every_rank_at_the_step_with_the_nan(ranks, tmp_path, device, wrapper):
    ranks.run(trains, tmp_path, device, wrapper)


def repeats_a_call(folder, device, dtype):
    with doomed_world(folder, TORCH_DIST_NAN_CHECK="1") as rank:
        with pytest.raises(
            dist.DistBackendError, match=r"rank 3 has a NaN .* at test_nan_check.py"
        ) as caught:
            for step in range(4):
                x = values(torch.float32, (5,), rank, step)
                x[4] = NAN if (rank, step) == (3, 3) else x[4]
                dist.all_reduce(x.to(dtype).to(device))
        assert (step, caught.value.ranks) == (3, (3,))
    device_still_works(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8[0], torch.complex64], ids=str)
def test_a_repeated_call_is_checked(ranks, tmp_path, device, dtype):
    ranks.run(repeats_a_call, tmp_path, device, dtype)


def overwrites_nans(folder, device):
    with doomed_world(folder, TORCH_DIST_NAN_CHECK="1") as rank:
        for name in REDUCING + MOVING:
            Case(name, torch.int32 if name in MOVING else torch.float32).check(device)
        sent = values(torch.float32, (3,), 1).index_fill(0, torch.tensor(0), float("inf"))
        x, whole = (torch.full((size,), NAN).to(device) for size in (3, 12))
        dist.broadcast(x := sent.to(device) if rank == 1 else x, 1)
        dist.all_gather_single(whole, x)
        assert torch.equal(whole.cpu(), sent.repeat(4))
        dist.barrier()
        pair = dist.new_group([0, 1])
        if rank < 2:
            with pytest.raises(dist.DistBackendError, match="rank 0 has a NaN in its input to send"):
                (dist.recv if rank else dist.send)(torch.full((3,), NAN).to(device), 1 - rank, pair)


def test_only_what_a_rank_sends_is_checked(ranks, tmp_path, device):
    ranks.run(overwrites_nans, tmp_path, device)


def beside_gloo():
    with (
        mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"),
        fresh_world(backend="cpu:gloo,tpu:tpu_dist"),
    ):
        Case("all_reduce").check("tpu")
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([NAN]))
        with pytest.raises(dist.DistBackendError, match="rank 1 has a NaN"):
            dist.all_reduce(torch.tensor([NAN if dist.get_rank() == 1 else 1.0]).to("tpu"))


def test_a_group_with_gloo_for_the_cpu_checks_both_kinds(ranks):
    ranks.run(beside_gloo)
