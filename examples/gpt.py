"""A small character-level GPT and its text, shared by the examples. Plain PyTorch."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.merge = nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        out: torch.Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return out


class GPT(nn.Module):
    def __init__(self, letters: int, context: int, width: int = 96, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.letter = nn.Embedding(letters, width)
        self.position = nn.Parameter(0.02 * torch.randn(context, width))
        nn.init.normal_(self.letter.weight, std=0.05)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, letters)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.norm(self.blocks(self.letter(tokens) + self.position)))
        return logits


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Text:
    """A file's text, or by default the English of Python's own help topics, as character numbers."""

    def __init__(self, path: Path | None, context: int) -> None:
        if path is None:
            from pydoc_data.topics import topics

            text = " ".join(" ".join(topics.values()).split())
        else:
            try:
                data = path.read_bytes()
            except OSError as error:
                raise SystemExit(f"cannot read {path}: {error.strerror}") from None
            encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            text = data.decode(encoding, errors="replace").replace("\r\n", "\n")
        if len(text) <= context:
            raise SystemExit(f"{path} has {len(text)} characters, and training needs more than {context}")
        self.context, self.letters = context, sorted(set(text))
        number = {letter: index for index, letter in enumerate(self.letters)}
        self.tokens = torch.tensor([number[letter] for letter in text])

    def batch(self, step: int, size: int, part: int = 0, parts: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and targets: one of `parts` shares of a batch that is the same on every rank."""
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(self.tokens) - self.context, (size,), generator=generator).chunk(parts)[
            part
        ]
        windows = self.tokens[starts[:, None] + torch.arange(self.context + 1)]
        return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
