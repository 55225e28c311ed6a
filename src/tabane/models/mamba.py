"""Mamba (Gu and Dao, 2023): selective state spaces in place of attention. Its context has no limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tabane import Tensor, nn
from tabane.ir.types import Shape, widened
from tabane.models.cache import Pass, Remembering, Room
from tabane.models.language import LanguageConfig, LanguageModel, hub_names
from tabane.models.model import HubFields
from tabane.models.sublayers import Block, Group, embedding, through


@dataclass(frozen=True, kw_only=True)
class MixerConfig(LanguageConfig):
    """The arguments of `nn.Mamba`."""

    state_size: int = 16
    expand: int = 2
    conv_width: int = 4
    step_rank: int | None = None
    mixer_bias: bool = False
    conv_bias: bool = True


class Mixer(nn.Mamba, Remembering):
    recurrent = True

    def __init__(self, config: MixerConfig, inner_norm_eps: float | None = None) -> None:
        super().__init__(
            config.width,
            state_size=config.state_size,
            expand=config.expand,
            conv_width=config.conv_width,
            step_rank=config.step_rank,
            bias=config.mixer_bias,
            conv_bias=config.conv_bias,
            inner_norm_eps=inner_norm_eps,
        )
        self.out_proj.weight.assign(self.out_proj.weight.detach() / math.sqrt(config.layers))

    def cache_shapes(self, room: Room) -> Sequence[Shape]:
        return [x.shape for x in self.initial_state(room.rows)]

    def forward(self, x: Tensor, run: Pass) -> Tensor:  # type: ignore[override]
        if not run.cache:
            return super().forward(x)
        window, scan = run.state(self)
        update, state = self.extend(x, nn.MambaState(window.astype(x.dtype), scan))
        run.replace(self, state)
        return update


def step_rank_from(fields: HubFields, name: str) -> int | None:
    rank: int | None = None if fields.take(name, "auto", Any) == "auto" else fields.take(name, kind=int)
    return rank


@dataclass(frozen=True, kw_only=True)
class MambaConfig(MixerConfig):
    norm_eps: float = 1e-5

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        return {"layers": 2 * sizes["layers"], "width": sizes["width"]}  # two weigh as much as a transformer's block


class Mamba(LanguageModel):
    config: MambaConfig
    hub_type, hub_class, hub_prefix = "mamba", "MambaForCausalLM", "backbone."
    hub_names = hub_names(
        tied=True,
        norm_eps=("layer_norm_epsilon", 1e-5),
        state_size=("state_size", 16),
        expand=("expand", 2),
        conv_width=("conv_kernel", 4),
        mixer_bias=("use_bias", False),
        conv_bias=("use_conv_bias", True),
    )
    hub_fixed: ClassVar = {"hidden_act": ["silu", "swish"], "rms_norm": [True], "ssm_cfg": [{}]}
    hub_ignored = (
        *(f"time_step_{name}" for name in ("scale", "min", "max", "init_scheme", "floor")),  # for initialization
        *("rescale_prenorm_residual", "residual_in_fp32", "use_mambapy", "use_associative_scan"),
        *("d_inner", "d_model", "n_layer", "fused_add_norm", "pad_vocab_size_multiple"),  # the original code's
    )
    hub_converted = ("step_rank",)

    def __init__(self, config: MambaConfig) -> None:
        super().__init__(config)
        self.backbone = Group(
            embeddings=embedding(config.vocabulary, config.width),
            layers=nn.ModuleList(
                Block(norm=nn.RMSNorm(config.width, config.norm_eps), mixer=Mixer(config)) for _ in range(config.layers)
            ),
            norm_f=nn.RMSNorm(config.width, config.norm_eps),
        )
        self._add_output_layer(self.backbone.embeddings)

    def features(self, ids: Tensor, run: Pass) -> Tensor:
        x = self.backbone.embeddings(ids)
        return through(self.backbone.layers, self.backbone.norm_f, x.astype(widened(x.dtype)), run)

    @classmethod
    def _settings_from(cls, fields: HubFields) -> dict[str, Any]:
        settings = super()._settings_from(fields)
        fields.require("intermediate_size", settings["expand"] * settings["width"])
        return settings | {"step_rank": step_rank_from(fields, "time_step_rank")}

    def hub_config(self) -> dict[str, Any]:
        return super().hub_config() | {"time_step_rank": self.config.step_rank or "auto"}
