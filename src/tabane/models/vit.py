"""The Vision Transformer (Dosovitskiy et al., 2021), with the keys of transformers' checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import tabane as tb
from tabane import Tensor, nn
from tabane.models.hub_fields import HubFields
from tabane.models.vision import ImageClassifier, check_config, check_size
from tabane.nn import functional as F

_FIELDS = {
    "channels": "num_channels",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "qkv_bias": "qkv_bias",
    "norm_eps": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
_RENAMED_IN_TRANSFORMERS = {
    "encoder.layer": "layers",
    **{f"attention.attention.{name}": f"attention.{name[0]}_proj" for name in ("query", "key", "value")},
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
_INITIAL_STD = 0.02


@dataclass(frozen=True)
class ViTConfig:
    classes: int = 1000
    channels: int = 3
    image_size: int = 224
    patch_size: int = 16
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int = 3072
    qkv_bias: bool = True
    norm_eps: float = 1e-12
    dropout: float = 0.0
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        check_config(self, "dropout", "attention_dropout")
        if self.width % self.heads or self.image_size < self.patch_size:
            raise ValueError(f"a ViT needs heads that divide its width, and patches that fit its images, got {self}.")


class Embeddings(nn.Module):
    """Images to tokens (..., 1 + patches, width). The first is the class token."""

    def __init__(self, config: ViTConfig) -> None:
        self.cls_token = nn.Parameter(tb.zeros((1, 1, config.width)))
        tokens = 1 + (config.image_size // config.patch_size) ** 2
        self.position_embeddings = nn.Parameter(tb.zeros((1, tokens, config.width)))
        projection = nn.Conv2d(config.channels, config.width, config.patch_size, config.patch_size)
        self.patch_embeddings = nn.Sequential({"projection": projection})

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embeddings(images).flatten(-2).mT
        first = tb.broadcast_to(self.cls_token[0], (*patches.shape[:-2], 1, patches.shape[-1]))
        return tb.concat([first, patches], axis=-2) + self.position_embeddings[0]


def _dense(inputs: int, outputs: int, **after: nn.Module) -> nn.Sequential:
    return nn.Sequential({"dense": nn.Linear(inputs, outputs), **after})


class Attention(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        self.heads, self.dropout = config.heads, config.attention_dropout
        self.attention = nn.ModuleDict(
            {name: nn.Linear(config.width, config.width, config.qkv_bias) for name in ("query", "key", "value")}
        )
        self.output = _dense(config.width, config.width, dropout=nn.Dropout(config.dropout))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).reshape(*x.shape[:-1], self.heads, -1).swapaxes(-2, -3) for f in self.attention.values())
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout if self.training else 0.0)
        update: Tensor = self.output(attended.swapaxes(-2, -3).flatten(-2))
        return update


class Block(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        self.layernorm_before = nn.LayerNorm(config.width, config.norm_eps)
        self.attention = Attention(config)
        self.layernorm_after = nn.LayerNorm(config.width, config.norm_eps)
        self.intermediate = _dense(config.width, config.hidden, activation=nn.GELU())
        self.output = _dense(config.hidden, config.width, dropout=nn.Dropout(config.dropout))

    def forward(self, x: Tensor) -> Tensor:
        attended: Tensor = self.attention(self.layernorm_before(x))
        x = x + attended
        update: Tensor = self.output(self.intermediate(self.layernorm_after(x)))
        return x + update


class Backbone(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        self.embeddings = Embeddings(config)
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = nn.Sequential({"layer": nn.Sequential(*(Block(config) for _ in range(config.layers)))})
        self.layernorm = nn.LayerNorm(config.width, config.norm_eps)

    def forward(self, images: Tensor) -> Tensor:
        summary: Tensor = self.layernorm(self.encoder(self.dropout(self.embeddings(images)))[..., 0, :])
        return summary


class ViT(ImageClassifier):
    config: ViTConfig
    hub_type = "vit"
    hub_class = "ViTForImageClassification"

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.vit = Backbone(config)
        self.classifier = nn.Linear(config.width, config.classes)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim > 1:
                nn.init.normal_(parameter, std=_INITIAL_STD)

    def features(self, images: Tensor) -> Tensor:
        check_size(self, images, self.config.image_size)
        summary: Tensor = self.vit(images)
        return summary

    @classmethod
    def from_hub_config(cls, fields: HubFields) -> Self:
        fields.require("hidden_act", "gelu")
        fields.ignore("initializer_range", "encoder_stride", "pooler_act", "pooler_output_size")
        labels = fields.take("id2label", None, dict | None)
        return cls(fields.build(ViTConfig, _FIELDS, classes=fields.take("num_labels", len(labels) if labels else 2)))

    def adapter_path(self, path: str) -> str:
        for ours, theirs in _RENAMED_IN_TRANSFORMERS.items():
            path = path.replace(ours, theirs)
        return path

    def hub_config(self) -> dict[str, Any]:
        labels = self.hub_notes.get("id2label") or {str(i): f"LABEL_{i}" for i in range(self.config.classes)}
        sizes = {theirs: getattr(self.config, ours) for ours, theirs in _FIELDS.items()}
        return {**sizes, "hidden_act": "gelu", "id2label": labels}
