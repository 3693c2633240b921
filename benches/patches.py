"""What the patches of kernels and tensor methods add to a training step, on one virtual device.

Two processes take turns, one with those patches and one without, so that both see the same machine.
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tpu_dist import _patches

SUBJECTS = ("arithmetic", "copies", "distributions", "gradients", "indexing", "normalization", "scalars")
SECONDS = 30
MODELS = {
    "transformer, 4 layers of 512, 512 tokens, float32": ("transformer", 512, "float32"),
    "the same with autocast": ("transformer", 512, "autocast"),
    "the same in bf16": ("transformer", 512, "bfloat16"),
    "8 convolutions with BatchNorm, 64 channels, 16 x 32 x 32": ("convolutions", 64, "float32"),
    "transformer of width 8, which is all host time": ("transformer", 8, "float32"),
}


def training_step(kind: str, width: int, precision: str) -> Callable[[], float]:
    import torch
    from torch import nn

    layers: list[nn.Module] = []
    for _ in range(4 if kind == "transformer" else 8):
        if kind == "transformer":
            layers.append(nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True))
        else:
            layers += [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = nn.Sequential(*layers).to("tpu", dtype)
    batch = torch.randn((4, width // 4, width) if kind == "transformer" else (16, width, 32, 32), dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter()
        with torch.autocast("tpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = model(batch.to("tpu", non_blocking=True)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.accelerator.synchronize()
        return time.perf_counter() - start

    return step


def serve(link: Connection, is_patched: bool, model: Any) -> None:
    for patch in () if is_patched else _patches.TABLE:
        if patch.function.startswith(tuple(f"_patches.{subject}:" for subject in SUBJECTS)):
            _patches.leave_out(patch.target)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    step = training_step(*model)
    while link.recv():
        link.send(step())


def ratios(model: Any) -> list[float]:
    with contextlib.ExitStack() as stack:
        links = []
        for is_patched in (True, False):
            ours, theirs = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(
                target=serve, args=(theirs, is_patched, model)
            )
            child.start()
            theirs.close()
            stack.callback(child.kill)
            links.append(ours)

        def seconds(link: Connection) -> float:
            link.send(True)
            return float(link.recv())

        for link in links * 5:
            seconds(link)
        found, end = [], time.monotonic() + SECONDS
        while time.monotonic() < end:
            first, without, again, last = (seconds(link) for link in (*links, *reversed(links)))
            found.append((first + last) / (without + again))
        return found


if __name__ == "__main__":
    os.environ["TPU_DIST_VIRTUAL"] = "v5e:1x1"
    for name, model in MODELS.items():
        low, median, high = (100 * (each - 1) for each in statistics.quantiles(ratios(model)))
        print(f"Patches add {median:.1f}% (quartiles {low:.1f} to {high:.1f}) to a step: {name}", flush=True)
