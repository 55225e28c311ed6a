"""The parts that language models share. A sublayer maps x (..., length, width) and the Pass to an update of x."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tabane import Tensor, nn
from tabane.ir.types import Shape
from tabane.models.cache import Pass, Remembering, Room
from tabane.nn import functional as F

INITIAL_STD = 0.02


def residual_std(layers: int) -> float:
    """Layers that add to the residual stream start smaller, so that its variance does not grow with depth."""
    return INITIAL_STD / math.sqrt(2 * layers)


def linear(inputs: int, outputs: int, bias: bool = False, std: float = INITIAL_STD) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def embedding(rows: int, width: int, padding_id: int | None = None, std: float = INITIAL_STD) -> nn.Embedding:
    if padding_id is not None and not -rows <= padding_id < rows:
        raise ValueError(f"the padding token must be in the vocabulary of {rows}, got {padding_id}.")
    table = nn.Embedding(rows, width, padding_id)
    nn.init.normal_(table.weight, std=std)
    return table


class Group(nn.Module):
    """Members under the names that a checkpoint gives them."""

    def __init__(self, **members: nn.Module) -> None:
        for name, member in members.items():
            self.add_module(name, member)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Block(Group):
    """Its members are pairs of a norm and a sublayer, each of which adds sublayer(norm(x)) to x."""

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        members = list(self.children())
        for norm, sublayer in zip(members[::2], members[1::2], strict=True):
            x = x + sublayer(normalized(norm, x), run)
        return x


def normalized(norm: Any, x: Tensor) -> Tensor:
    """The residual stream may be wider than the weights."""
    y: Tensor = norm(x).astype(norm.weight.dtype)
    return y


def through(blocks: nn.ModuleList, norm: nn.Module, x: Tensor, run: Pass) -> Tensor:
    for block in blocks:
        x = block(x, run)
    return normalized(norm, x)


class Attending(Remembering):
    """Causal attention, with its keys and values in the cache. Subclasses add the projections."""

    def __init__(
        self, kv_heads: int, head_width: int, dropout: float, scale: float | None = None, window: int | None = None
    ) -> None:
        self.kv_heads, self.head_width = kv_heads, head_width
        self.dropout, self.scale, self.window = dropout, scale, window

    def cache_shapes(self, room: Room) -> Sequence[Shape]:
        return [(room.rows, room.positions, self.kv_heads, self.head_width)] * 2

    def in_heads(self, x: Tensor) -> Tensor:
        """(..., length, heads, head_width), as the methods below take their operands."""
        return x.reshape(*x.shape[:-1], -1, self.head_width)

    def attend_causally(self, q: Tensor, k: Tensor, v: Tensor, run: Pass) -> Tensor:
        if not run.cache:
            return self.attend(q, k, v, is_causal=True)
        run.append(self, (k, v))
        k, v = run.read(self)
        return self.attend(q, k, v, is_causal=True, query_offset=run.positions[:, 0])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **limits: Any) -> Tensor:
        """The heads' results side by side, (..., length, heads · head_width)."""
        attended = F.scaled_dot_product_attention(
            q.swapaxes(-2, -3),
            k.swapaxes(-2, -3),
            v.swapaxes(-2, -3),
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.scale,
            enable_gqa=q.shape[-2] != k.shape[-2],
            window=self.window,
            **limits,
        )
        return attended.swapaxes(-2, -3).flatten(-2, -1).astype(q.dtype)


class Attention(Attending):
    """With a projection each for queries, keys, values and output. Rotary `frequencies` mark the positions."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        output_std: float,
        *,
        bias: bool = False,
        dropout: float = 0.0,
        window: int | None = None,
        frequencies: nn.Buffer | None = None,
    ) -> None:
        super().__init__(kv_heads, head_width, dropout, window=window)
        self.q_proj = linear(width, heads * head_width, bias)
        self.k_proj = linear(width, kv_heads * head_width, bias)
        self.v_proj = linear(width, kv_heads * head_width, bias)
        self.o_proj = linear(heads * head_width, width, bias, output_std)
        self.frequencies = frequencies

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.in_heads(self.k_proj(x)), self.in_heads(self.v_proj(x))

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        update: Tensor = self.o_proj(self.mix(self.in_heads(self.q_proj(x)), x, run))
        return update

    def mix(self, q: Tensor, x: Tensor, run: Pass) -> Tensor:
        k, v = self.keys_and_values(x)
        if self.frequencies is not None:
            q, k = (F.rotary_embedding(each, run.positions[..., None], self.frequencies) for each in (q, k))
        return self.attend_causally(q, k, v, run)


class GatedMLP(nn.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, width: int, hidden: int, output_std: float, bias: bool = False) -> None:
        self.gate_proj = linear(width, hidden, bias)
        self.up_proj = linear(width, hidden, bias)
        self.down_proj = linear(hidden, width, bias, output_std)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        update: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return update
