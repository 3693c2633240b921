"""Slices that come and go. Each is a job of its own, with FSDP2 inside it and torchft between them.

python lighthouse.py &
tpurun --virtual v5p:1x2x1 slices.py 0 &
tpurun --virtual v5p:1x2x1 slices.py 1

Kill either slice, and the other goes on. Start it again, and it takes the other's weights.
"""

import argparse
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from gpt import GPT, Text, loss_of
from torch.distributed.fsdp import fully_shard
from torchft.local_sgd import DiLoCo
from tpu_dist.torchft import ProcessGroup

CONTEXT = 32
BATCH = 8
"""For each slice."""
SLICES = 2
RATE, MOMENTUM, OUTER_RATE = 0.02, 0.5, 0.7
LOCAL_STEPS = 2
"""With DiLoCo, between two exchanges."""
TEXT = Text(None, CONTEXT)


def make_model() -> GPT:
    torch.manual_seed(0)
    return GPT(len(TEXT.letters), CONTEXT, width=32, layers=1)


def batch_of(number: int, replica: int) -> tuple[torch.Tensor, torch.Tensor]:
    return TEXT.batch(number * SLICES + replica, BATCH)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class Replica:
    def __init__(self, args: argparse.Namespace) -> None:
        self.number, self.pause, self.together = args.replica, args.pause, 0
        self.model = make_model().to("tpu")
        fully_shard(self.model, mesh=dist.init_device_mesh("tpu", (dist.get_world_size(),)))
        # torchft reads the state from another thread, and FSDP2 swaps a model's parameters during a step.
        self.weights: dict[str, Any] = dict(self.model.named_parameters())
        self.optimizer = torch.optim.SGD(self.weights.values(), RATE, 0 if args.diloco else MOMENTUM)
        timeout = timedelta(seconds=args.timeout)
        self.manager = torchft.Manager(
            ProcessGroup(timeout),
            self.load_state_dict,
            self.state_dict,
            min_replica_size=1,
            use_async_quorum=not args.diloco,
            timeout=timeout,
            quorum_timeout=timeout,
            lighthouse_addr=args.lighthouse,
            replica_id=f"slice_{args.replica}",
            init_sync=False,
        )

    def state_dict(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict(), "together": self.together}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.together = state["together"]
        say(f"took the weights for step {self.manager.current_step() + 1}")

    def backward(self, number: int) -> float:
        rank, size = dist.get_rank(), dist.get_world_size()
        inputs, targets = (each.chunk(size)[rank].to("tpu") for each in batch_of(number, self.number))
        loss = loss_of(self.model(inputs), targets)
        loss.backward()
        return loss.item()

    def note_step(self, loss: float) -> None:
        count = self.manager.num_participants()
        self.together += count == SLICES
        say(f"step {self.manager.current_step():3}  loss {loss:.4f}  slices {count}")
        time.sleep(self.pause)

    def train(self, steps: int) -> None:
        """The slices average their gradients in every step. One that fails is made again."""
        while self.together < steps:
            self.manager.start_quorum()
            self.optimizer.zero_grad()
            loss = self.backward(self.manager.current_step())
            for work in [self.manager.allreduce(weight.grad.to_local()) for weight in self.weights.values()]:
                work.wait()
            if self.manager.should_commit():
                self.optimizer.step()
                self.note_step(loss)

    def train_with_diloco(self, steps: int) -> None:
        """Each slice makes a few steps alone, and then they average how far they have moved."""
        outer = torch.optim.SGD(self.weights.values(), OUTER_RATE, MOMENTUM, nesterov=True)
        with DiLoCo(self.manager, [self.model], self.optimizer, outer, LOCAL_STEPS):
            while self.together < steps:
                step = self.manager.current_step()
                for local in range(LOCAL_STEPS):
                    self.optimizer.zero_grad()
                    loss = self.backward(step * LOCAL_STEPS + local)
                    self.optimizer.step()
                if self.manager.current_step() > step:
                    self.note_step(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replica", type=int, choices=range(SLICES))
    parser.add_argument("--steps", type=int, default=1000, help="end after so many that had both slices")
    parser.add_argument("--pause", type=float, default=0, help="seconds to rest after each step")
    parser.add_argument("--diloco", action="store_true")
    parser.add_argument("--lighthouse", default="http://127.0.0.1:29510")
    parser.add_argument("--timeout", type=float, default=120, help="seconds; it must outlast a compile")
    parser.add_argument("--save", help="a file for the last weights")
    args = parser.parse_args()

    dist.init_process_group("tpu_dist")
    print(f"process {os.getpid()} is rank {dist.get_rank()} of slice {args.replica}", flush=True)
    replica = Replica(args)
    (replica.train_with_diloco if args.diloco else replica.train)(args.steps)
    weights = {name: weight.detach().full_tensor().cpu() for name, weight in replica.weights.items()}
    say(f"sum of the weights {sum(weight.sum().item() for weight in weights.values()):.6f}")
    if args.save and dist.get_rank() == 0:
        torch.save(weights, args.save)
    replica.manager.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
