"""Attention over packed documents without TorchTitan's flex and varlen kernels, which need a GPU."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch
from torchtitan.models.common.attention import FlexInnerAttention, InnerAttention, VarlenInnerAttention


class MaskedAttention(InnerAttention):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):  # type: ignore[misc]
        @property
        def is_full_attention(self) -> bool:
            return True

        def build_attention_metadata(self, positions: torch.Tensor, **_limits: Any) -> torch.Tensor:
            """A token at position p of its document sees itself and the p tokens before it."""
            index = torch.arange(len(positions), device=positions.device)
            distance = index[:, None] - index[None, :]
            return (distance >= 0) & (distance <= positions[:, None])

    def __init__(self, config: Config) -> None:
        super().__init__()

    # TorchTitan's sharding rules find the arguments by these names.
    def forward(
        self,
        q_THK: torch.Tensor,
        k_THK: torch.Tensor,
        v_THV: torch.Tensor,
        *,
        attention_metadata: torch.Tensor,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q_THK, k_THK, v_THV))
        with spmd_types.no_typecheck():
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, attn_mask=attention_metadata, scale=scale, enable_gqa=enable_gqa
            )
        return out.squeeze(0).transpose(0, 1)


def use_masked_attention(model: Any) -> None:
    """Replaces the causal flex and varlen attention in a model's config. It works on any device."""
    for name, old, parent, field in list(model.traverse(InnerAttention.Config)):
        if isinstance(old, MaskedAttention.Config):
            continue
        is_plain = type(old) in (FlexInnerAttention.Config, VarlenInnerAttention.Config)
        if not is_plain or not old.is_full_attention:
            raise ValueError(
                f"{name} is a {type(old).__qualname__}: only full causal attention runs on a TPU"
            )
        setattr(parent, field, MaskedAttention.Config(sharding_config=old.sharding_config))
