"""Calls that `torch.compile` cannot trace, and makes between graphs."""

import warnings

import torch
import torch.distributed as dist


def rooted_and_paired(x):
    rank, y = dist.get_rank(), x * 2
    dist.all_reduce(y, async_op=True).wait()
    z = y + rank
    dist.broadcast(z, 3)
    z = z + rank
    if rank % 2:
        dist.recv(z, rank - 1)
    else:
        dist.send(z, rank + 1)
    return z + 1


def between_graphs(device):
    torch._dynamo.reset()
    compiled = torch.compile(rooted_and_paired, backend="tpu" if device == "tpu" else "aot_eager")
    with warnings.catch_warnings(action="ignore"):
        return compiled(torch.tensor([dist.get_rank() + 1.0]).to(device)).item()


def test_roots_peers_and_handles_work_inside_a_compiled_function(ranks, device):
    assert ranks.run(between_graphs, device) == [24, 24, 26, 26]
