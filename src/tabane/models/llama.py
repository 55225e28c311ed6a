"""Llama (Touvron et al., 2023): rotary positions, grouped queries, RMS norms and SwiGLU."""

from __future__ import annotations

import math
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar

from tabane import Tensor, nn
from tabane.models.cache import Pass
from tabane.models.language import LanguageConfig, LanguageModel, hub_names
from tabane.models.model import HubFields, UnsupportedError
from tabane.models.rope import Rope
from tabane.models.sublayers import Attention, Block, GatedMLP, Group, embedding, residual_std, through
from tabane.models.weights import Keys
from tabane.tensors.variables import Variable

_PLAIN_ROPE = Rope()


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(LanguageConfig):
    heads: int
    hidden: int  # the MLP's width
    context: int = 2048
    kv_heads: int | None = None  # as many as `heads` by default
    head_width: int | None = None  # width // heads by default
    rope: Rope | None = _PLAIN_ROPE
    tied: bool = False
    norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    scaled_embedding: bool = False  # whether embeddings are multiplied by √width
    padding_id: int | None = None  # a token whose embedding gets no gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_width is None:
            self._require_multiple("width", "heads")
        if self.kv_heads is not None:
            self._require_multiple("heads", "kv_heads")

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        hidden = 32 * math.ceil(sizes["width"] * 8 / 3 / 32)  # as many weights as in an ungated MLP of 4 · width
        return {**sizes, "hidden": hidden, "kv_heads": sizes["heads"] // 2}


# The fields that Llama's descendants also have.
FAMILY_NAMES = hub_names(
    tied=False,
    heads=("num_attention_heads", 32),
    hidden=("intermediate_size", MISSING),
    kv_heads=("num_key_value_heads", 8),
    head_width=("head_dim", None),
    norm_eps=("rms_norm_eps", 1e-6),
    attention_dropout=("attention_dropout", 0.0),
    padding_id=("pad_token_id", None),
)


class Llama(LanguageModel):
    config: LlamaConfig
    hub_type, hub_class, hub_prefix = "llama", "LlamaForCausalLM", "model."
    hub_leftovers = ("*.rotary_emb.inv_freq",)
    hub_names = FAMILY_NAMES | {
        "context": ("max_position_embeddings", 2048),
        "kv_heads": ("num_key_value_heads", None),
        "attention_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
    }
    hub_fixed: ClassVar = {"hidden_act": ["silu", "swish"], "rope_interleaved": [False]}
    hub_ignored: ClassVar[tuple[str, ...]] = ("pretraining_tp", "is_llama_config")
    hub_converted: ClassVar[tuple[str, ...]] = ("rope", "scaled_embedding")
    hub_rope_base: ClassVar[float | None] = 10_000.0  # its default, or None if there is no rope
    last_norm: ClassVar[str] = "norm"

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self._head_width = config.head_width or config.width // config.heads
        self._output_std = residual_std(config.layers)
        # One table for all layers, so that a compiled step works out each angle once.
        rope = config.rope
        self.frequencies = nn.Buffer(rope.frequencies(self._head_width), persistent=False) if rope else None
        self.model = Group(
            embed_tokens=embedding(config.vocabulary, config.width, config.padding_id),
            layers=nn.ModuleList(self._block(i) for i in range(config.layers)),
            **{self.last_norm: self._norm()},
        )
        self._add_output_layer(self.model.embed_tokens)

    def _block(self, index: int) -> Block:
        return Block(
            input_layernorm=self._norm(),
            self_attn=self._attention(),
            post_attention_layernorm=self._norm(),
            **self._feed_forward(index),
        )

    def _norm(self) -> nn.Module:
        return nn.RMSNorm(self.config.width, self.config.norm_eps)

    def _attention(self, window: int | None = None) -> nn.Module:
        c = self.config
        sizes = c.width, c.heads, c.kv_heads or c.heads, self._head_width, self._output_std
        return Attention(
            *sizes, bias=c.attention_bias, dropout=c.attention_dropout, window=window, frequencies=self.frequencies
        )

    def _feed_forward(self, index: int) -> dict[str, nn.Module]:
        return {"mlp": GatedMLP(self.config.width, self.config.hidden, self._output_std, self.config.mlp_bias)}

    def features(self, ids: Tensor, run: Pass) -> Tensor:
        x = self._scaled(self.model.embed_tokens(ids))
        return through(self.model.layers, getattr(self.model, self.last_norm), x, run)

    def _scaled(self, embeddings: Tensor) -> Tensor:
        return embeddings * math.sqrt(self.config.width) if self.config.scaled_embedding else embeddings

    @classmethod
    def _settings_from(cls, fields: HubFields) -> dict[str, Any]:
        settings = super()._settings_from(fields)
        base = cls.hub_rope_base
        return settings | {"rope": base and Rope.from_hub_config(fields, base, settings["context"])}

    def hub_config(self) -> dict[str, Any]:
        c = self.config
        if (c.rope is None) != (self.hub_rope_base is None):
            raise UnsupportedError(f"transformers' {self.hub_class} cannot have rope={c.rope}; save with tb.save.")
        sizes = {"num_key_value_heads": c.kv_heads or c.heads, "head_dim": self._head_width}
        tying = {"tie_word_embeddings": c.tied and not c.scaled_embedding}
        return super().hub_config() | sizes | tying | (c.rope.hub_config() if c.rope else {})

    def stored_weights(self) -> list[tuple[Variable, list[Keys]]]:
        """transformers cannot scale embeddings, so their table is saved scaled, and apart from the output layer."""
        weights, table = super().stored_weights(), self.model.embed_tokens.weight
        if not self.config.scaled_embedding:
            return weights
        at, (key, *tied) = next((i, keys) for i, (x, keys) in enumerate(weights) if x is table)
        weights[at] = nn.Buffer(self._scaled(table.detach())), [key]
        return [*weights, (table, tied)] if tied else weights
