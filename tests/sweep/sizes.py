"""Layers at sizes where a sum in a narrow type stops growing. The catalogues' samples are too small."""

import functools
import types

import torch
from torch import nn

from sweep import modules
from sweep.compare import against_the_cpu

ROWS = (4096, 8)
IMAGES = (4, 4, 32, 32)
LABELS = torch.arange(4096) % 3

# A layer, and its inputs or their shapes.
ENTRIES = {
    "Linear": (nn.Linear(8, 4), ROWS),
    "Linear.wide": (nn.Linear(4096, 4), ROWS[::-1]),
    "Conv1d": (nn.Conv1d(4, 4, 3), (4, 4, 1024)),
    "Conv2d": (nn.Conv2d(4, 4, 3, groups=2), IMAGES),
    "ConvTranspose2d": (nn.ConvTranspose2d(4, 2, 3), IMAGES),
    "Embedding": (nn.Embedding(3, 4), LABELS),
    "BatchNorm2d": (nn.BatchNorm2d(4), IMAGES),
    "GroupNorm": (nn.GroupNorm(2, 4), IMAGES),
    "InstanceNorm2d": (nn.InstanceNorm2d(4, affine=True), IMAGES),
    "LayerNorm": (nn.LayerNorm(8), ROWS),
    "LayerNorm.wide": (nn.LayerNorm(4096), ROWS[::-1]),
    "RMSNorm": (nn.RMSNorm(8), ROWS),
    "RMSNorm.wide": (nn.RMSNorm(4096), ROWS[::-1]),
    "PReLU": (nn.PReLU(), ROWS),
    "Softmax": (nn.Softmax(0), ROWS),
    "LogSoftmax": (nn.LogSoftmax(0), ROWS),
    "AvgPool2d": (nn.AvgPool2d(32), IMAGES),
    "AdaptiveAvgPool2d": (nn.AdaptiveAvgPool2d(2), IMAGES),
    "Upsample": (nn.Upsample(scale_factor=32), (1, 2, 2, 2)),
    "Upsample.bilinear": (nn.Upsample(scale_factor=32, mode="bilinear"), (1, 2, 2, 2)),
    "CrossEntropyLoss": (nn.CrossEntropyLoss(), ROWS, LABELS),
    "CrossEntropyLoss.wide": (nn.CrossEntropyLoss(label_smoothing=0.1), ROWS[::-1], LABELS[:8]),
    "NLLLoss": (nn.NLLLoss(), ROWS, LABELS),
    "MSELoss": (nn.MSELoss(), ROWS, ROWS),
    "L1Loss": (nn.L1Loss(), ROWS, ROWS),
    "BCELoss": (nn.BCELoss(), ROWS, ROWS),
    "CosineSimilarity": (nn.CosineSimilarity(0), ROWS, ROWS),
    "GRU": (nn.GRU(8, 4), (8, 512, 8)),
    "LSTM": (nn.LSTM(8, 4), (8, 512, 8)),
}


def checks(name, dtype, is_compiled, count):
    layer, *inputs = ENTRIES[name]

    def drawn(shape):
        values = torch.rand(shape).clamp(0.01, 0.99) if name == "BCELoss" else torch.randn(shape) + 1
        return values.to(dtype).requires_grad_()

    given = types.SimpleNamespace(
        args=[drawn(each) if isinstance(each, tuple) else each for each in inputs], kwargs={}
    )
    program = functools.partial(modules.run, layer.to(dtype), given)
    yield "", functools.partial(against_the_cpu, program, dtype, is_compiled, trusts_the_cpu=False)
