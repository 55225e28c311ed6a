"""Jamba (Lieber et al., 2024): Mamba layers with a few of attention, and experts in some. It marks no positions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tabane import nn
from tabane.models.llama import FAMILY_NAMES
from tabane.models.mamba import Mixer, MixerConfig, step_rank_from
from tabane.models.mixtral import EXPERT_NAMES, Experts, ExpertsConfig, WithExperts
from tabane.models.model import HubFields
from tabane.models.rope import Rope
from tabane.models.sublayers import Block


@dataclass(frozen=True, kw_only=True)
class JambaConfig(ExpertsConfig, MixerConfig):
    """Layer i, counted from 0, has attention if i % attention_period == attention_offset, and experts likewise."""

    rope: Rope | None = None
    attention_period: int = 8
    attention_offset: int = 4
    expert_period: int = 2
    expert_offset: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in ("attention", "expert"):
            offset, period = getattr(self, f"{part}_offset"), getattr(self, f"{part}_period")
            self._require(offset < period, f"{part}_offset must be below its {part}_period, got {offset} and {period}")

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        period = min(sizes["layers"], 6)
        return super()._sized(**sizes) | {"attention_period": period, "attention_offset": period // 2}


class JambaExperts(Experts):
    """Jamba's checkpoints call the gate a router."""

    hub_names: ClassVar = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

    @property
    def gate(self) -> nn.TopKGate:
        return self.router

    @gate.setter
    def gate(self, gate: nn.TopKGate) -> None:
        self.router = gate


class Jamba(WithExperts):
    config: JambaConfig
    hub_type, hub_class, hub_rope_base = "jamba", "JambaForCausalLM", None
    hub_names = FAMILY_NAMES | {
        **EXPERT_NAMES,
        "context": ("max_position_embeddings", 262_144),
        "padding_id": ("pad_token_id", 0),
        "experts": ("num_experts", 16),
        "attention_period": ("attn_layer_period", 8),
        "attention_offset": ("attn_layer_offset", 4),
        "expert_period": ("expert_layer_period", 2),
        "expert_offset": ("expert_layer_offset", 1),
        "state_size": ("mamba_d_state", 16),
        "expand": ("mamba_expand", 2),
        "conv_width": ("mamba_d_conv", 4),
        "mixer_bias": ("mamba_proj_bias", False),
        "conv_bias": ("mamba_conv_bias", True),
    }
    hub_fixed: ClassVar = WithExperts.hub_fixed | {"sliding_window": [None]}
    hub_ignored = (
        *("output_router_logits", "num_logits_to_keep"),
        *("use_mamba_kernels", "use_mambapy", "use_associative_scan"),
    )
    hub_converted = (*WithExperts.hub_converted, "step_rank")
    last_norm = "final_layernorm"

    def _block(self, index: int) -> Block:
        c = self.config
        attends = index % c.attention_period == c.attention_offset
        routes = index % c.expert_period == c.expert_offset and c.experts > 1
        return Block(
            input_layernorm=self._norm(),
            **{"self_attn": self._attention()} if attends else {"mamba": Mixer(c, c.norm_eps)},
            pre_ff_layernorm=self._norm(),
            feed_forward=self._experts(JambaExperts, normalize=False) if routes else self._feed_forward(index)["mlp"],
        )

    @classmethod
    def _settings_from(cls, fields: HubFields) -> dict[str, Any]:
        return super()._settings_from(fields) | {"step_rank": step_rank_from(fields, "mamba_dt_rank")}

    def hub_config(self) -> dict[str, Any]:
        return super().hub_config() | {"mamba_dt_rank": self.config.step_rank or "auto", "use_mamba_kernels": False}
