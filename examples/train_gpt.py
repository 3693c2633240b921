"""Trains a small GPT with DistributedDataParallel.

tpurun train_gpt.py                       # on a TPU host
tpurun --virtual v5e:2x2 train_gpt.py     # on any Linux machine
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import GPT, Text, loss_of
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 32


@torch.no_grad()
def sample(model: GPT, text: Text, device: str, length: int) -> str:
    tokens = text.tokens[:CONTEXT]
    for _ in range(length):
        logits = model(tokens[None, -CONTEXT:].to(device)).cpu()[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.6).softmax(-1), 1)])
    return "".join(text.letters[token] for token in tokens.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT with DDP.")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16, help="sequences per rank")
    parser.add_argument("--device", default="tpu")
    args = parser.parse_args()
    text = Text(args.text, CONTEXT)

    dist.init_process_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = GPT(len(text.letters), CONTEXT).to(args.device)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    if rank == 0:
        weights = sum(parameter.numel() for parameter in model.parameters())
        print(f"{weights:,} weights, {len(text.tokens):,} characters, {ranks} ranks on {args.device}")
        print("The first step compiles, which takes a while.")

    start = time.monotonic()
    for step in range(1, args.steps + 1):
        inputs, targets = text.batch(step, args.batch * ranks, rank, ranks)
        loss = loss_of(parallel(inputs.to(args.device)), targets.to(args.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0 or step in (1, args.steps):
            mean = loss.detach().clone()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if rank == 0:
                print(
                    f"step {step:4}/{args.steps}  loss {mean.item():.4f}  {time.monotonic() - start:5.1f} s"
                )

    if rank == 0:
        print(f"sample: {sample(model, text, args.device, 200)!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
