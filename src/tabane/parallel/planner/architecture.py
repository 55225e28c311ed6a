"""The sizes of a transformer, which are all that the planner knows of a model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tabane.models import GPT2Config, LanguageConfig, LlamaConfig, MistralConfig, MixtralConfig, UnsupportedError

COVERED = (GPT2Config, LlamaConfig, MistralConfig, MixtralConfig)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A stack of equal blocks. The defaults are Llama's."""

    vocabulary: int
    layers: int
    width: int
    hidden: int  # the width of the MLP, or of each expert
    heads: int
    kv_heads: int
    head_width: int
    context: int
    tied: bool = False
    gated: bool = True  # SwiGLU, with three matrices; otherwise two
    learned_positions: bool = False
    biases: int = 0  # the elements of one block's linear biases
    norm_weights: int = 1  # a gain, or a gain and a bias
    dropout: bool = False  # on each sublayer's output
    window: int | None = None
    experts: int = 0
    top_k: int = 1

    @classmethod
    def of(cls, config: LanguageConfig) -> Architecture:
        c = config
        if not isinstance(c, GPT2Config | LlamaConfig) or type(c) not in COVERED:
            covered = ", ".join(each.__name__ for each in COVERED)
            raise UnsupportedError(f"the planner's formulas cover {covered}, and not a {type(c).__name__}.")
        if isinstance(c, GPT2Config):
            hidden, kv_heads, head_width = c.hidden or 4 * c.width, c.heads, c.width // c.heads
            biases = c.bias * (5 * c.width + hidden)
        else:
            hidden, kv_heads, head_width = c.hidden, c.kv_heads or c.heads, c.head_width or c.width // c.heads
            biases = c.attention_bias * ((c.heads + 2 * kv_heads) * head_width + c.width)
            biases += c.mlp_bias * (2 * hidden + c.width)
        return cls(
            vocabulary=c.vocabulary,
            layers=c.layers,
            width=c.width,
            hidden=hidden,
            heads=c.heads,
            kv_heads=kv_heads,
            head_width=head_width,
            context=c.context,
            tied=c.tied,
            gated=isinstance(c, LlamaConfig),
            learned_positions=isinstance(c, GPT2Config),
            biases=biases,
            norm_weights=1 + getattr(c, "bias", False),
            dropout=getattr(c, "residual_dropout", 0) > 0,
            window=getattr(c, "window", None),
            experts=getattr(c, "experts", 0),
            top_k=getattr(c, "top_k", 1),
        )

    @cached_property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @cached_property
    def key_width(self) -> int:
        return self.kv_heads * self.head_width

    @cached_property
    def mlp_weights(self) -> int:
        """Those of one MLP or expert."""
        return (2 + self.gated) * self.width * self.hidden

    @cached_property
    def expert_weights(self) -> int:
        """Those of one block's experts."""
        return self.experts * self.mlp_weights

    @cached_property
    def block_weights(self) -> int:
        """Those of one block, without its experts."""
        attention = 2 * self.width * (self.query_width + self.key_width)
        router_or_mlp = self.experts * self.width or self.mlp_weights
        return attention + router_or_mlp + self.biases + 2 * self.norm_weights * self.width

    @cached_property
    def active_weights(self) -> int:
        """Those of one block that a token meets."""
        return self.block_weights + (self.top_k * self.mlp_weights if self.experts else 0)

    @cached_property
    def table_weights(self) -> int:
        """Those of the embedding, and equally of the output layer."""
        return self.vocabulary * self.width

    @cached_property
    def position_weights(self) -> int:
        return self.learned_positions * self.context * self.width

    @cached_property
    def parameters(self) -> int:
        ends = (2 - self.tied) * self.table_weights + self.position_weights + self.norm_weights * self.width
        return self.layers * (self.block_weights + self.expert_weights) + ends

    def attention_flops(self, sequence: int) -> float:
        """Those of one token's forward pass through one block, over the keys that a causal mask leaves."""
        window = min(self.window or sequence, sequence)
        return 4 * self.query_width * window * (1 - window / (2 * sequence))

    def flops(self, sequence: int) -> float:
        """Those of one token's forward and backward passes, with nothing computed twice."""
        return 3 * (self.layers * (2 * self.active_weights + self.attention_flops(sequence)) + 2 * self.table_weights)
