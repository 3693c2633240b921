"""A tensor-parallel model under torch.compile, whose collectives can stay fused with its compute.

TPU_DIST_HANDSHAKE=compile tpurun --virtual v5e:2x2 tensor_parallel.py
"""

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
import tpu_dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 128


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = x + self.down(self.up(x).relu())
        return out


def make_step(layers: int) -> Callable[[], torch.Tensor]:
    """One step of learning a fixed function. Each layer has an all-reduce each way."""
    torch.manual_seed(0)
    mesh = init_device_mesh("tpu", (dist.get_world_size(),))
    model = nn.Sequential(*(Layer() for _ in range(layers))).to("tpu")
    for layer in model:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x = torch.randn(32, WIDTH).to("tpu")

    @torch.compile(backend="tpu")
    def loss_of(x: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(x), x.sin())

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(x)
        loss.backward()
        optimizer.step()
        return loss

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tensor-parallel model under torch.compile.")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    dist.init_process_group()
    step = make_step(args.layers)
    losses = [step().item() for _ in range(args.steps)]
    if dist.get_rank() == 0:
        counts = tpu_dist.stats()
        print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}")
        print(f"graphs fused: {counts['graphs_fused']}, split: {counts['graphs_split']}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
