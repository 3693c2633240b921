"""Trains the small GPT with FSDP2, on a mesh that is placed for the slice, and saves a checkpoint.

tpurun --virtual v5e:2x2 train_sharded.py                           # FSDP2
tpurun --virtual v5e:2x2 train_sharded.py --tensor 2                # with tensor parallelism
tpurun --virtual v5p:1x2x1 --slices 2 train_sharded.py --replicas 2 # HSDP, a replica on each slice
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import tpu_dist
from gpt import GPT, Text, loss_of
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT with FSDP2.")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--tensor", type=int, default=1, help="ranks that share each matrix product")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument(
        "--checkpoint", type=Path, metavar="DIR", help="resume from it, at any world size, and save"
    )
    args = parser.parse_args()

    dist.init_process_group()
    parts = dist.get_world_size() // args.tensor
    shape = (args.replicas, parts // args.replicas, args.tensor)
    mesh = tpu_dist.init_device_mesh("tpu", shape, mesh_dim_names=("replica", "shard", "tensor"))
    part = mesh.get_local_rank("replica") * shape[1] + mesh.get_local_rank("shard")

    torch.manual_seed(0)
    text = Text(None, 16)
    model = GPT(len(text.letters), 16, width=32, layers=1).to("tpu")
    for block in model.blocks if args.tensor > 1 else ():
        parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["replica", "shard"] if args.replicas > 1 else mesh["shard"])
    if args.checkpoint and args.checkpoint.exists():
        load(model.state_dict(), checkpoint_id=args.checkpoint)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False)
    losses = []
    for step in range(args.steps):
        inputs, targets = text.batch(step, 8 * parts, part, parts)
        loss = loss_of(model(inputs.to("tpu")), targets.to("tpu"))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if args.checkpoint:
        save(model.state_dict(), checkpoint_id=args.checkpoint)
    first_and_last = torch.tensor([losses[0], losses[-1]])
    dist.all_reduce(first_and_last, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"loss {first_and_last[0]:.4f} to {first_and_last[1]:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
