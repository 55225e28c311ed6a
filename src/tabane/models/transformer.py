"""The encoder-decoder Transformer (Vaswani et al., 2017), with each norm before its sublayer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tabane as tb
from tabane import Tensor, nn
from tabane.ir.types import Shape
from tabane.models.cache import Pass, Room
from tabane.models.language import LanguageConfig, LanguageModel
from tabane.models.sublayers import Attention, Block, Group, embedding, linear, residual_std, through
from tabane.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(LanguageConfig):
    """The encoder and the decoder have `layers` each, and share the vocabulary and its embedding."""

    heads: int
    context: int = 512  # for the source, and for the decoder's ids
    hidden: int | None = None  # the MLP's width; four times the model's by default
    dropout: float = 0.0  # on the embeddings, the attention weights and the MLP's output

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("width", "heads")
        self._require(self.width % 2 == 0, f"width must be even, for its sines and cosines, got {self.width}")

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        return {**sizes, "layers": sizes["layers"] // 2}


class EncoderAttention(Attention):
    def cache_shapes(self, room: Room) -> Sequence[Shape]:
        return []

    def mix(self, q: Tensor, x: Tensor, run: Pass) -> Tensor:
        return self.attend(q, *self.keys_and_values(x), key_lengths=run.source_lengths)


class CrossAttention(Attention):
    def cache_shapes(self, room: Room) -> Sequence[Shape]:
        return super().cache_shapes(room._replace(positions=room.source_positions))

    def mix(self, q: Tensor, x: Tensor, run: Pass) -> Tensor:
        if run.source is None and not run.cache:
            return tb.zeros_like(x)
        k, v = run.read(self) if run.source is None else self.keys_and_values(run.source)
        return self.attend(q, k, v, key_lengths=run.source_lengths)


class MLP(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        hidden = config.hidden or 4 * config.width
        self.up_proj = linear(config.width, hidden, True)
        self.down_proj = linear(hidden, config.width, True, residual_std(config.layers))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        update: Tensor = self.dropout(self.down_proj(F.relu(self.up_proj(x))))
        return update


class Transformer(LanguageModel):
    """`model(ids, source=..., source_lengths=...)` gives the logits after the decoder's `ids`, for a padded `source`.

    Without a source it models plain text. The ids up to half the context are decoded alone, and are then the source
    for the rest.
    """

    config: TransformerConfig
    hub_type = "tabane_transformer"

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.embed_tokens = embedding(config.vocabulary, config.width, std=config.width**-0.5)
        self.frequencies = nn.Buffer(F.rotary_frequencies(config.width), persistent=False)
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = self._stack(self_attn=EncoderAttention)
        self.decoder = self._stack(self_attn=Attention, cross_attn=CrossAttention)
        self._add_output_layer(self.embed_tokens)

    def _stack(self, **attentions: type[Attention]) -> Group:
        c = self.config

        def block() -> Block:
            sizes = c.width, c.heads, c.heads, c.width // c.heads, residual_std(c.layers)
            members: dict[str, nn.Module] = {}
            for name, kind in attentions.items():
                members |= {f"{name}_norm": nn.LayerNorm(c.width), name: kind(*sizes, dropout=c.dropout)}
            return Block(**members, mlp_norm=nn.LayerNorm(c.width), mlp=MLP(c))

        return Group(layers=nn.ModuleList(block() for _ in range(c.layers)), norm=nn.LayerNorm(c.width))

    def _embedded(self, ids: Tensor, run: Pass) -> Tensor:
        x, angles = self.embed_tokens(ids), run.positions[..., None] * self.frequencies
        waves = tb.concat([tb.sin(angles), tb.cos(angles)], -1).astype(x.dtype)
        embedded: Tensor = self.dropout(x * math.sqrt(self.config.width) + waves)
        return embedded

    def encode(self, source: Tensor, lengths: Tensor | None = None) -> Tensor:
        run = Pass(tb.arange(source.shape[-1], device=source.device), source_lengths=lengths)
        return through(self.encoder.layers, self.encoder.norm, self._embedded(source, run), run)

    def remember(self, source: Tensor, run: Pass) -> None:
        """Puts the keys and values that the decoder takes from `source` in the cache."""
        encoded = self.encode(source, run.source_lengths)
        for layer in self.decoder.modules():
            if isinstance(layer, CrossAttention):
                run.append(layer, layer.keys_and_values(encoded))

    def features(self, ids: Tensor, run: Pass) -> Tensor:
        return through(self.decoder.layers, self.decoder.norm, self._embedded(ids, run), run)

    def encoded_count(self, length: int) -> int:
        """How many ids at the start of a plain text are the source of its last."""
        half = self.config.context // 2
        return half if length > half else 0

    def _read(self, ids: Any, source: Any = None, source_lengths: Any = None, **inputs: Any) -> tuple[Tensor, Pass]:
        if inputs:
            raise TypeError(f"this Transformer takes ids, source and source_lengths, and got {', '.join(inputs)}.")
        ids = self._checked("ids", ids)
        if source is None:
            if source_lengths is not None:
                raise ValueError("this Transformer got source_lengths without a source.")
            if not (cut := self.encoded_count(ids.shape[-1])):
                return super()._read(ids)
            (first, _), (second, run) = super()._read(ids[..., :cut]), self._read(ids[..., cut:], ids[..., :cut])
            return tb.concat([first, second], -2), run
        source = self._checked("a source", source)
        if source.shape[:-1] != ids.shape[:-1]:
            raise tb.ShapeError(
                f"this Transformer needs a source for each row of ids, got {source.shape} and {ids.shape}."
            )
        lengths = None if source_lengths is None else tb.asarray(source_lengths, device=ids.device)
        positions = tb.arange(ids.shape[-1], device=ids.device)
        run = Pass(positions, source=self.encode(source, lengths), source_lengths=lengths)
        return self.features(ids, run), run
