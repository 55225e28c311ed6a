"""Mixtral (Jiang et al., 2024): Mistral with a mixture of experts in place of each MLP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tabane as tb
from tabane import Tensor, nn
from tabane.models.cache import Pass
from tabane.models.llama import Llama, LlamaConfig
from tabane.models.mistral import Mistral, MistralConfig
from tabane.models.sublayers import INITIAL_STD
from tabane.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(LlamaConfig):
    experts: int = 8
    top_k: int = 2  # the experts that each token goes to
    balance_loss: float = 0.001  # as transformers' router_aux_loss_coef: even routing costs top_k times this
    router_z_loss: float = 0.0

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        dense = super()._sized(**sizes)
        return dense | {"experts": 4, "hidden": dense["hidden"] // 2}  # a token costs what it does in Llama


EXPERT_NAMES = {
    "top_k": ("num_experts_per_tok", 2),
    "balance_loss": ("router_aux_loss_coef", 0.001),
    "router_z_loss": ("router_z_loss_coef", 0.0),  # transformers passes over it
}


class Experts(nn.MixtureOfExperts):
    """The weights are stacked for `tb.grouped_matmul`, and a state dict has a key for each expert's."""

    hub_names: ClassVar[Mapping[str, str]] = {"w1": "w1", "w2": "w2", "w3": "w3"}

    def _slice_keys(self) -> Mapping[str, list[str]]:
        experts = range(self.gate.experts)
        return {ours: [f"experts.{i}.{theirs}.weight" for i in experts] for ours, theirs in self.hub_names.items()}

    def forward(self, x: Tensor, run: Pass) -> Tensor:  # type: ignore[override]
        update, routing = super().forward(x)
        run.routings.append(routing)
        return update


class WithExperts(Llama):
    """What Mixtral and Jamba share."""

    config: ExpertsConfig

    def _experts(self, kind: type[Experts], *, normalize: bool) -> Experts:
        c = self.config
        layer = kind(c.width, c.hidden, c.experts, c.top_k, normalize=normalize)
        for weight in layer.parameters():
            nn.init.normal_(weight, std=self._output_std if weight is layer.w2 else INITIAL_STD)
        return layer

    def _routing_loss(self, routings: Sequence[F.Routing]) -> Tensor:
        """As in transformers, the tokens of all layers are pooled."""
        c = self.config
        pooled = F.Routing(*map(tb.stack, zip(*((x.choices, x.weights, x.logits) for x in routings))))
        loss = c.balance_loss * c.top_k * F.load_balancing_loss(pooled)
        return loss + c.router_z_loss * F.router_z_loss(pooled) if c.router_z_loss else loss


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(ExpertsConfig, MistralConfig):
    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        return super()._sized(**sizes) | {"window": None}


class Mixtral(WithExperts, Mistral):
    config: MixtralConfig
    hub_type, hub_class, hub_rope_base = "mixtral", "MixtralForCausalLM", 1e6
    hub_names = Mistral.hub_names | {
        **EXPERT_NAMES,
        "experts": ("num_local_experts", 8),
        "window": ("sliding_window", None),
        "norm_eps": ("rms_norm_eps", 1e-5),
    }
    hub_fixed: ClassVar = Mistral.hub_fixed | {"router_jitter_noise": [0.0]}
    hub_ignored = ("output_router_logits",)

    def _feed_forward(self, index: int) -> dict[str, nn.Module]:
        return {"block_sparse_moe": self._experts(Experts, normalize=True)}
