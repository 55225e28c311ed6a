"""Mistral (Jiang et al., 2023): Llama with attention over a sliding window."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tabane import nn
from tabane.models.llama import FAMILY_NAMES, Llama, LlamaConfig


@dataclass(frozen=True, kw_only=True)
class MistralConfig(LlamaConfig):
    window: int | None = None  # how many tokens each one attends to, itself included; all by default

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        return super()._sized(**sizes) | {"window": sizes["context"] // 2}


class Mistral(Llama):
    config: MistralConfig
    hub_type, hub_class = "mistral", "MistralForCausalLM"
    hub_names = FAMILY_NAMES | {"context": ("max_position_embeddings", 131_072), "window": ("sliding_window", 4096)}

    def _attention(self, window: int | None = None) -> nn.Module:
        return super()._attention(self.config.window)
