"""Trains the small GPT with FSDP2 on machines that get taken away, and loses no step.

tpurun --virtual v5e:2x2 preemptible.py checkpoints/

Send tpurun SIGTERM at any moment, and run it again: the losses are those of an unbroken run.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import tpu_dist
from gpt import GPT, Text, loss_of
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset


class Batches(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """This rank's share of each step's batch. So the step's number is the position in the data."""

    def __init__(self, text: Text) -> None:
        self.text, self.rank, self.size = text, dist.get_rank(), dist.get_world_size()

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.text.batch(step, 8 * self.size, self.rank, self.size)


class Checkpoints:
    """A folder for each. The last one is removed only once the next is whole."""

    def __init__(self, folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.folder, self.model, self.optimizer = folder, model, optimizer

    def _state(self, position: int) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "position": position}

    def _whole(self) -> list[Path]:
        # torch writes that file last.
        return sorted(path.parent for path in self.folder.glob("step-*/.metadata"))

    def resume(self) -> int:
        """Gives the first step that is still to do."""
        if not (whole := self._whole()):
            return 0
        load(state := self._state(0), checkpoint_id=whole[-1])
        saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **saved)
        return int(state["position"])

    def save(self, position: int) -> None:
        save(self._state(position), checkpoint_id=self.folder / f"step-{position:09}")
        if dist.get_rank() == 0:
            for older in self._whole()[:-1]:
                shutil.rmtree(older)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT, and survive preemptions.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="for checkpoints; every host must see it")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50, help="against faults that give no notice")
    args = parser.parse_args()

    dist.init_process_group()
    mesh = tpu_dist.init_device_mesh("tpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    text = Text(None, 16)
    model = GPT(len(text.letters), 16, width=32, layers=1).to("tpu")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    checkpoints = Checkpoints(args.folder, model, optimizer)
    saved = step = checkpoints.resume()

    for inputs, targets in DataLoader(Batches(text), None, sampler=range(step, args.steps), num_workers=1):
        # Before the step, so that every rank takes notice before there is any work to lose.
        if tpu_dist.should_stop():
            break
        loss = loss_of(model(inputs.to("tpu")), targets.to("tpu"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if dist.get_rank() == 0:
            print(f"step {step}  loss {loss.item():.6f}")
        if step % args.save_every == 0:
            checkpoints.save(saved := step)
    if step > saved:
        checkpoints.save(step)
    if dist.get_rank() == 0:
        print(f"{'finished' if step >= args.steps else 'stopped'} after step {step}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
