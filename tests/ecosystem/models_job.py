"""Pretrained models on two devices. `models_job.py NAME` runs one rank of a check."""

import copy
import sys

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        narrowing = [nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*narrowing if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """With the names of timm's weights."""

    def __init__(self, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(before, width), Block(width, width)))
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet(name):
    start = load_file(hf_hub_download(name, "model.safetensors"))
    start |= {key: start[key][:10] for key in ("fc.weight", "fc.bias")}

    def loss(model, step):
        generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
        images, labels = (
            torch.randn(4, 3, 64, 64, generator=generator),
            torch.randint(10, (4,), generator=generator),
        )
        weight = next(model.parameters())
        return F.cross_entropy(model(images.to(weight)), labels.to(weight.device))

    def trained(device, dtype, group):
        model = ResNet18(10)
        model.load_state_dict(start)
        parallel = DistributedDataParallel(model.to(device, dtype), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)
        for step in range(3):
            optimizer.zero_grad()
            loss(parallel, step).backward()
            optimizer.step()
        with torch.no_grad():
            evaluation = loss(parallel.eval(), 9).item()
        changes = {key: value.cpu().double() - start[key] for key, value in model.state_dict().items()}
        return changes, evaluation

    cpus, cpus_loss = trained("cpu", torch.float64, dist.new_group(backend="gloo"))
    # In float32 a ReLU at its corner may go either way, and each that does moves the gradients by up to 2%.
    for dtype, of_weights, of_the_rest in ((torch.float64, 1e-6, 1e-6), (torch.float32, 0.15, 1e-3)):
        ours, our_loss = trained("tpu", dtype, None)
        for key in start:
            error = (ours[key] - cpus[key]).norm() / cpus[key].norm()
            assert error < (of_weights if key.endswith(("weight", "bias")) else of_the_rest), (
                dtype,
                key,
                error,
            )
        assert_close(our_loss, cpus_loss, rtol=of_the_rest, atol=0)


def gpt2(name):
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(name, n_layer=2)
    loaded.resize_token_embeddings(1024)
    tokens = torch.randint(1024, (2, 16), generator=torch.Generator().manual_seed(dist.get_rank())).to("tpu")

    def gradients(is_checkpointed, seed=0):
        model = copy.deepcopy(loaded).train().to("tpu")
        if is_checkpointed:
            model.gradient_checkpointing_enable()
        for block in model.transformer.h:
            fully_shard(block)
        fully_shard(model)
        assert model.lm_head.weight is model.transformer.wte.weight
        calls = []
        model.transformer.h[0].mlp.dropout.register_forward_pre_hook(lambda *_: calls.append(None))
        torch.manual_seed(2 * seed + dist.get_rank())
        for _ in range(2):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        assert len(calls) == (4 if is_checkpointed else 2)
        return {key: weight.grad.full_tensor().cpu() for key, weight in model.named_parameters()}

    plain, other_masks = gradients(False), gradients(False, seed=1)
    assert all((other_masks[key] - plain[key]).norm() > 0.01 * plain[key].norm() for key in plain)
    assert_close(gradients(True), plain)


if __name__ == "__main__":
    dist.init_process_group()
    globals()[sys.argv[1]](sys.argv[2])
    dist.destroy_process_group()
