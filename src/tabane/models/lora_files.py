"""LoRA adapters in the format of Hugging Face's peft."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from tabane import nn
from tabane.models.gpt2 import Conv1D
from tabane.models.hub import Source
from tabane.models.hub_fields import HubFields, UnsupportedError
from tabane.models.lora import LoRALinear, adapters_of, attach, ends_with, linear_layers, new_adapters
from tabane.models.model import Model
from tabane.models.weight_files import contents_of, write_settings, write_tensors
from tabane.models.weights import fill
from tabane.nn.loading import listed
from tabane.tensors.variables import Variable

_Module = TypeVar("_Module", bound=nn.Module)
_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def save_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters, and any other layer that was unfrozen, such as a new output layer."""
    adapters = adapters_of(model, "save_lora")
    (rank, alpha, dropout), *others = {(x.rank, x.alpha, x.dropout) for x in adapters.values()}
    if others:
        raise ValueError("save_lora needs one rank, alpha and dropout for all adapters; add them in one call.")
    own = {id(x) for x, _ in _weights(model, adapters, ())}
    trained = [key for key, x in model.named_parameters() if x.is_trained and id(x) not in own]
    whole = list(dict.fromkeys(key.rpartition(".")[0] for key in trained))
    if mixed := [
        x for x in whole if not x or any(f"{x}.".startswith(f"{a}.") or a.startswith(f"{x}.") for a in adapters)
    ]:
        raise ValueError(
            f"save_lora cannot store the unfrozen weights of {listed(mixed)}, which also has adapters; "
            "call merge_lora and save the whole model."
        )
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "target_modules": [_names(model, path)[0] for path in adapters],
        "modules_to_save": [_names(model, path)[0] for path in whole] or None,
        "fan_in_fan_out": any(isinstance(x.base_layer, Conv1D) for x in adapters.values()),
    }
    arrays = {key: np.asarray(x.detach()) for x, (key, *_) in _weights(model, adapters, whole)}
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as commits:
        changed = write_settings(folder / _CONFIG, config, commits)
        write_tensors(folder / _WEIGHTS, arrays, commits)
        if changed:  # it must never describe other weights
            (folder / _CONFIG).unlink(missing_ok=True)


def load_lora(model: _Module, name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> _Module:
    """Like `add_lora`, with adapters from a folder or the Hub. If they do not fit, the model is unchanged."""
    source = Source(name_or_folder, revision)
    files = source.files(_CONFIG, _WEIGHTS)
    if missing := [name for name in (_CONFIG, _WEIGHTS) if name not in files]:
        raise FileNotFoundError(
            f"{source.name} has no {missing[0]}. Tabane never opens pickle files such as adapter_model.bin."
        )
    rank, alpha, dropout, ends = _read_config(HubFields.read(files[_CONFIG]))
    stored = contents_of(files[_WEIGHTS])
    adapted = {key.removeprefix(_PREFIX).removesuffix(".lora_A.weight") for key in stored}
    paths = [path for path in linear_layers(model) if adapted.intersection(_names(model, path))]
    if not paths:
        raise UnsupportedError(
            f"{source.name} adapts no layer of this {type(model).__name__}: it has {listed(stored)}."
        )
    named = ((path, name) for path, _ in model.named_modules() for name in _names(model, path))
    whole = [path for path, name in named if any(ends_with(name, end) for end in ends)]
    adapters = new_adapters(model, paths, rank, alpha, dropout)
    fill(_weights(model, adapters, whole), stored, source.name)
    attach(model, adapters)
    for path in whole:
        model.get_submodule(path).requires_grad_()
    return model


def _names(model: nn.Module, path: str) -> list[str]:
    """peft's name for a layer, and then ours, which is that of earlier releases of transformers."""
    return list(dict.fromkeys([model.adapter_path(path) if isinstance(model, Model) else path, path]))


def _weights(
    model: nn.Module, adapters: dict[str, LoRALinear], whole: Iterable[str]
) -> list[tuple[Variable, list[str]]]:
    layers = {f"{path}.{name}": getattr(x, name) for path, x in adapters.items() for name in ("lora_A", "lora_B")}
    layers |= {path: model.get_submodule(path) for path in whole}
    return [
        (x, [_PREFIX + name for name in _names(model, key)])
        for path, layer in layers.items()
        for key, x in layer._saved(f"{path}.").items()
    ]


def _read_config(fields: HubFields) -> tuple[int, float, float, tuple[str, ...]]:
    fields.require("peft_type", "LORA")
    fields.require("bias", "none")
    # The other ways to start also change the base model's weights.
    fields.require("init_lora_weights", True, False, "gaussian", "orthogonal", "eva")
    for name in ("use_dora", "use_qalora", "lora_bias", "ensure_weight_tying"):
        fields.require(name, False)
    for name in ("rank_pattern", "alpha_pattern", "loftq_config"):
        fields.require(name, {}, None)
    # The stored keys tell which layers have adapters, and the layers tell how their weights lie.
    fields.ignore("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out")
    fields.ignore("base_model_name_or_path", "revision", "auto_mapping", "task_type", "inference_mode", "peft_version")
    fields.ignore("megatron_core", "qalora_group_size", "eva_config")
    rank, alpha = fields.take("r", 8), fields.take("lora_alpha", 8.0)
    if fields.take("use_rslora", False) and rank > 0:  # its scale is alpha / √rank
        alpha *= math.sqrt(rank)
    settings = (
        rank,
        alpha,
        fields.take("lora_dropout", 0.0),
        fields.take("modules_to_save", (), tuple[str, ...] | None) or (),
    )
    fields.finish(allow_null=True)  # peft writes null for each variant that is not in use
    return settings
