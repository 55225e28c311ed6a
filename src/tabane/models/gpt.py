"""GPT: a decoder-only transformer with GPT-2's layout (Radford et al., 2019)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import tabane as tb
from tabane import Tensor, nn
from tabane.nn import functional as F

SIZES = {
    "tiny": {"layers": 2, "heads": 2, "width": 32, "context": 32},
    "small": {"layers": 4, "heads": 4, "width": 128, "context": 64},
    "medium": {"layers": 6, "heads": 6, "width": 384, "context": 256},
    "large": {"layers": 12, "heads": 12, "width": 768, "context": 1024},
}
_INITIAL_STD = 0.02


@dataclass(frozen=True)
class GPTConfig:
    vocabulary: int
    layers: int
    heads: int
    width: int
    context: int  # the most tokens that the model sees at once
    bias: bool = False  # in the linear layers and the norms

    def __post_init__(self) -> None:
        if min(self.vocabulary, self.layers, self.heads, self.width, self.context) < 1:
            raise ValueError(f"a GPT's sizes must be positive, got {self}.")
        if self.width % self.heads:
            raise ValueError(f"a GPT's width must be a multiple of its heads, got {self.width} and {self.heads}.")

    @classmethod
    def preset(cls, size: str, vocabulary: int) -> Self:
        if size not in SIZES:
            raise ValueError(f"there is no size {size!r}; the sizes are {', '.join(SIZES)}.")
        return cls(vocabulary, bias=False, **SIZES[size])


def _linear(config: GPTConfig, inputs: int, outputs: int, *, residual: bool = False) -> nn.Linear:
    """Layers that add to the residual stream start smaller, so that its variance does not grow with depth."""
    layer = nn.Linear(inputs, outputs, bias=config.bias)
    nn.init.normal_(layer.weight, std=_INITIAL_STD / math.sqrt(2 * config.layers if residual else 1))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def _embedding(rows: int, width: int) -> nn.Embedding:
    table = nn.Embedding(rows, width)
    nn.init.normal_(table.weight, std=_INITIAL_STD)
    return table


class Attention(nn.Module):
    """Causal self-attention: (..., length, width) to the same."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = _linear(config, config.width, 3 * config.width)
        self.out = _linear(config, config.width, config.width, residual=True)

    def forward(self, x: Tensor) -> Tensor:
        parts = tb.split(self.qkv(x), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:-1], self.heads, -1).swapaxes(-2, -3) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        update: Tensor = self.out(attended.swapaxes(-2, -3).reshape(x.shape))
        return update


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, bias=config.bias)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(config.width, bias=config.bias)
        self.up = _linear(config, config.width, 4 * config.width)
        self.down = _linear(config, 4 * config.width, config.width, residual=True)

    def forward(self, x: Tensor) -> Tensor:
        attended: Tensor = self.attention(self.attention_norm(x))
        x = x + attended
        update: Tensor = self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))
        return x + update


class GPT(nn.Module):
    """Token ids (..., length) to the logits of each next token (..., length, vocabulary)."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = _embedding(config.vocabulary, config.width)
        self.positions = _embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width, bias=config.bias)

    def forward(self, ids: Any) -> Tensor:
        x = self.tokens(ids)
        if x.ndim < 2 or not 0 < x.shape[-2] <= self.config.context:
            raise tb.ShapeError(
                f"this GPT needs ids of shape (..., length) with a length from 1 to {self.config.context}, "
                f"got {x.shape[:-1]}."
            )
        x = self.blocks(x + self.positions.weight[: x.shape[-2]])
        return F.linear(self.norm(x), self.tokens.weight)  # the output layer is tied to the embedding
