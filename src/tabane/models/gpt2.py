"""GPT-2 (Radford et al., 2019): a decoder-only transformer with learned positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Literal

import tabane as tb
from tabane import Tensor, nn
from tabane.models.cache import Pass
from tabane.models.language import LanguageConfig, LanguageModel, hub_names
from tabane.models.model import HubFields
from tabane.models.sublayers import Attending, Block, Group, embedding, linear, residual_std, through
from tabane.models.weights import Keys
from tabane.nn import functional as F
from tabane.tensors.variables import Variable

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


@dataclass(frozen=True, kw_only=True)
class GPT2Config(LanguageConfig):
    heads: int
    context: int = 1024
    hidden: int | None = None  # the MLP's width; four times the model's by default
    bias: bool = False  # in the linear layers and the norms
    activation: Literal["gelu_new", "gelu_pytorch_tanh", "gelu", "relu"] = "gelu_new"
    norm_eps: float = 1e-5
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    scale_by_depth: bool = False  # whether the nth layer also divides its attention scores by n

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("width", "heads")
        self._require(self.activation in _ACTIVATIONS, f"activation must be one of {', '.join(_ACTIVATIONS)}")


class Conv1D(nn.Module):
    """A linear layer whose weight is (in_features, out_features), as in GPT-2's checkpoints."""

    transposed = True  # as LoRA must know

    def __init__(self, layer: nn.Linear) -> None:
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = nn.Parameter(layer.weight.detach().T), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class Attention(Attending):
    def __init__(self, config: GPT2Config, depth: int) -> None:
        width, head_width = config.width, config.width // config.heads
        scale = 1 / (math.sqrt(head_width) * (depth if config.scale_by_depth else 1))
        super().__init__(config.heads, head_width, config.attention_dropout, scale)
        self.c_attn = Conv1D(linear(width, 3 * width, config.bias))
        self.c_proj = Conv1D(linear(width, width, config.bias, residual_std(config.layers)))
        self.resid_dropout = nn.Dropout(config.residual_dropout)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        q, k, v = map(self.in_heads, tb.split(self.c_attn(x), 3, axis=-1))
        update: Tensor = self.resid_dropout(self.c_proj(self.attend_causally(q, k, v, run)))
        return update


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        hidden = config.hidden or 4 * config.width
        self.activation = config.activation
        self.c_fc = Conv1D(linear(config.width, hidden, config.bias))
        self.c_proj = Conv1D(linear(hidden, config.width, config.bias, residual_std(config.layers)))
        self.dropout = nn.Dropout(config.residual_dropout)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        update: Tensor = self.dropout(self.c_proj(_ACTIVATIONS[self.activation](self.c_fc(x))))
        return update


class GPT2(LanguageModel):
    config: GPT2Config
    hub_type, hub_class, hub_prefix = "gpt2", "GPT2LMHeadModel", "transformer."
    hub_leftovers = ("*.attn.bias", "*.attn.masked_bias")
    hub_names = hub_names(
        tied=True,
        layers=("n_layer", MISSING),
        width=("n_embd", MISSING),
        heads=("n_head", 12),
        context=("n_positions", 1024),
        hidden=("n_inner", None),
        activation=("activation_function", "gelu_new"),
        norm_eps=("layer_norm_epsilon", 1e-5),
        embedding_dropout=("embd_pdrop", 0.1),
        attention_dropout=("attn_pdrop", 0.1),
        residual_dropout=("resid_pdrop", 0.1),
        scale_by_depth=("scale_attn_by_inverse_layer_idx", False),
    )
    hub_fixed: ClassVar = {"scale_attn_weights": [True], "add_cross_attention": [False]}
    hub_ignored = (
        *("n_ctx", "reorder_and_upcast_attn"),  # scores are always float32
        *(f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")),
    )
    hub_converted = ("bias",)

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        norm = functools.partial(nn.LayerNorm, config.width, config.norm_eps, bias=config.bias)
        self.transformer = Group(
            wte=embedding(config.vocabulary, config.width),
            wpe=embedding(config.context, config.width),
            drop=nn.Dropout(config.embedding_dropout),
            h=nn.ModuleList(
                Block(ln_1=norm(), attn=Attention(config, i + 1), ln_2=norm(), mlp=MLP(config))
                for i in range(config.layers)
            ),
            ln_f=norm(),
        )
        self._add_output_layer(self.transformer.wte)

    def features(self, ids: Tensor, run: Pass) -> Tensor:
        body = self.transformer
        places = body.wpe(run.positions) if run.cache else body.wpe.weight[: ids.shape[-1]]
        return through(body.h, body.ln_f, body.drop(body.wte(ids) + places), run)

    @classmethod
    def _settings_from(cls, fields: HubFields) -> dict[str, Any]:
        return super()._settings_from(fields) | {"bias": True}

    def stored_weights(self) -> list[tuple[Variable, list[Keys]]]:
        """transformers' GPT-2 always has biases, so a model without them is saved with zeros."""
        weights = super().stored_weights()
        for name, layer in self.named_modules():
            if isinstance(layer, Conv1D | nn.LayerNorm) and layer.bias is None and layer.weight is not None:
                weights.append((nn.Buffer(tb.zeros(layer.weight.shape[-1], layer.weight.dtype)), [f"{name}.bias"]))
        return weights
