"""A model trained by a framework that starts processes: `frameworks_job.py NAME`.

Each rank checks its result against plain torch on the whole batch, on the CPU.
"""

import copy
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import torch
import tpu_dist
from torch import nn

X = torch.randn(3, 2, 4, 8, generator=torch.Generator().manual_seed(0))
"""By step and rank."""


class Block(nn.Sequential):
    pass


def fresh():
    torch.manual_seed(1)
    model = nn.Sequential(Block(nn.Linear(8, 8), nn.Tanh()), Block(nn.Linear(8, 8)))
    return model, copy.deepcopy(model)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.3, 0.9)


def train(model, optimizer, backward, batches):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(batch).square().mean())
        optimizer.step()


def check(name, model, plain, device, tolerance=1e-5):
    train(plain, sgd(plain), torch.Tensor.backward, X)
    got = model(X[0, 0].to(device))
    torch.testing.assert_close(got.cpu(), plain(X[0, 0]), rtol=tolerance, atol=tolerance)
    assert tpu_dist.stats()["device_calls"] > 0
    os.write(1, f"{name} trained on {torch.distributed.get_world_size()} x {got.device.type}\n".encode())


def accelerate():
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    accelerator = Accelerator()
    set_seed(0)
    model, plain = fresh()
    model, optimizer = accelerator.prepare(model, sgd(model))
    own = X[:, accelerator.process_index].to(accelerator.device)
    train(model, optimizer, accelerator.backward, own[:2])
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    train(model, optimizer, accelerator.backward, own * 3)
    accelerator.load_state("state")
    train(model, optimizer, accelerator.backward, own[2:])
    check(type(model).__name__, model, plain, accelerator.device)
    accelerator.end_training()


def fabric():
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import FSDPStrategy

    for name, options, tolerance in (
        ("ddp", {}, 1e-5),
        ("bf16", {"accelerator": "tpu", "devices": 2, "precision": "bf16-mixed"}, 3e-2),
        ("fsdp", {"devices": 2, "strategy": FSDPStrategy(auto_wrap_policy={Block})}, 1e-5),
    ):
        runner = Fabric(**options)
        runner.launch()
        model, plain = fresh()
        dtypes = set()
        model[1].register_forward_hook(lambda _module, _inputs, out, dtypes=dtypes: dtypes.add(out.dtype))
        model, optimizer = runner.setup(model, sgd(model))
        train(model, optimizer, runner.backward, runner.to_device(X[:, runner.global_rank]))
        assert dtypes == {torch.bfloat16 if name == "bf16" else torch.float32}
        check(name, model, plain, runner.device, tolerance)
    single = Fabric(devices=1)
    assert single.device.type == "tpu"


def trainer():
    from pytorch_lightning import LightningModule, Trainer

    class Lit(LightningModule):
        def __init__(self):
            super().__init__()
            self.model, _ = fresh()

        def training_step(self, batch):
            return self.model(batch[self.global_rank]).square().mean()

        def configure_optimizers(self):
            return sgd(self)

    # The second one counts its devices after the runtime has started.
    for epochs, batches, checkpoint in ((1, X[:2], None), (2, X[2:], "first.ckpt")):
        lit = Lit()
        runner = Trainer(devices=-1, max_epochs=epochs, logger=False, enable_checkpointing=False)
        runner.fit(lit, (batch for batch in batches), ckpt_path=checkpoint)
        assert runner.world_size == 2
        runner.save_checkpoint("first.ckpt")
    check("trainer", lit.model.to("tpu"), fresh()[1], "tpu")


def under_each_name():
    """`pytorch_lightning` and `lightning_fabric` are published as copies of the two halves of `lightning`,
    with the names replaced. This puts the names back."""
    halves = {"lightning_fabric": "lightning.fabric", "pytorch_lightning": "lightning.pytorch"}
    for alone, half in halves.items():
        folder = Path(importlib.util.find_spec(alone).origin).parent
        copied = shutil.copytree(folder, half.replace(".", "/"), ignore=shutil.ignore_patterns("*.pyc"))
        for file in Path(copied).rglob("*.py"):
            file.write_text(re.sub("|".join(halves), lambda name: halves[name[0]], file.read_text()))
    Path("lightning/__init__.py").touch()
    sys.path.insert(0, os.getcwd())
    for name in (*halves, *halves.values()):
        package = importlib.import_module(name)
        runner = package.Fabric(devices=1) if "fabric" in name else package.Trainer(devices=1, logger=False)
        print(f"{name} picks {runner.strategy.root_device.type}")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
