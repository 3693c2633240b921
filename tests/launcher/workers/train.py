"""Data-parallel training with checkpoints, whose loss does not depend on the number of ranks.

It goes as far as the step in the file `allowed`, and keeps meeting its peers while it waits there.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

backend, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
if backend == "tpu_dist":
    import tpu_dist  # noqa: F401
dist.init_process_group(backend)
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
first, second = torch.randn(8, 16, dtype=torch.float64) / 3, torch.randn(16, 1, dtype=torch.float64) / 4
inputs = torch.randn(steps, 24, 8, dtype=torch.float64)
targets = inputs.sum(-1, keepdim=True).sin()
step, checkpoint = 0, folder / "checkpoint.pt"
if checkpoint.exists():
    step, first, second = torch.load(checkpoint)
weights = [first.requires_grad_(), second.requires_grad_()]
attempt = f"world {world} restarts {os.environ['TORCHELASTIC_RESTART_COUNT']}"
print(f"resumed: {attempt} rank {rank} step {step} pid {os.getpid()}")

while step < steps:
    may_go = torch.tensor([int((folder / "allowed").read_text() or 0) > step], dtype=torch.int32)
    dist.all_reduce(may_go, dist.ReduceOp.MIN)
    if not may_go:
        time.sleep(0.05)
        continue
    errors = (inputs[step, rank::world] @ first).tanh() @ second - targets[step, rank::world]
    loss = errors.square().sum() / 24
    gradients = torch.autograd.grad(loss, weights)
    with torch.no_grad():
        for value in (*gradients, loss):
            dist.all_reduce(value)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= 0.1 * gradient
    step += 1
    if rank == 0 and step % 4 == 0:
        torch.save((step, first.detach(), second.detach()), folder / "draft.pt")
        (folder / "draft.pt").rename(checkpoint)
    print(f"step {step} loss {loss.item()!r}")
dist.destroy_process_group()
