"""Architectures by name, or from a Hugging Face config.json."""

from __future__ import annotations

import difflib
import typing
from collections.abc import Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from tabane.models import GPT2, GPT2Config, HubFields, LanguageConfig, Llama, LlamaConfig, Mistral, Mixtral
from tabane.models.hub import Source
from tabane.parallel.planner.architecture import Architecture

_LLAMA_3 = {"vocabulary": 128_256, "kv_heads": 8, "context": 131_072}
_MISTRAL = {"vocabulary": 32_000, "layers": 32, "width": 4096, "hidden": 14_336, "heads": 32, "kv_heads": 8}
_GPT2 = {"vocabulary": 50_257, "bias": True, "residual_dropout": 0.1}
PRESETS: Mapping[str, tuple[Any, Mapping[str, Any]]] = {
    "gpt2": (GPT2, _GPT2 | {"layers": 12, "width": 768, "heads": 12}),
    "gpt2-xl": (GPT2, _GPT2 | {"layers": 48, "width": 1600, "heads": 25}),
    "llama-2-7b": (Llama, _MISTRAL | {"hidden": 11_008, "kv_heads": 32, "context": 4096}),
    "llama-3.2-1b": (Llama, _LLAMA_3 | {"layers": 16, "width": 2048, "hidden": 8192, "heads": 32, "tied": True}),
    "llama-3.2-3b": (Llama, _LLAMA_3 | {"layers": 28, "width": 3072, "hidden": 8192, "heads": 24, "tied": True}),
    "llama-3.1-8b": (Llama, _LLAMA_3 | {"layers": 32, "width": 4096, "hidden": 14_336, "heads": 32}),
    "llama-3.1-70b": (Llama, _LLAMA_3 | {"layers": 80, "width": 8192, "hidden": 28_672, "heads": 64}),
    "llama-3.1-405b": (Llama, _LLAMA_3 | {"layers": 126, "width": 16_384, "hidden": 53_248, "heads": 128}),
    "mistral-7b": (Mistral, _MISTRAL | {"context": 32_768, "window": 4096}),
    "mixtral-8x7b": (Mixtral, _MISTRAL | {"context": 32_768, "experts": 8, "top_k": 2}),
}

_QWEN = {"context": ("max_position_embeddings", 32_768), "kv_heads": ("num_key_value_heads", MISSING)}
_QWEN_EXPERTS = {
    "hidden": ("moe_intermediate_size", MISSING),
    "experts": ("num_experts", MISSING),
    "top_k": ("num_experts_per_tok", MISSING),
    "attention_bias": ("attention_bias", False),
}
# For each model_type, the model with the same sizes, and the fields that it names differently.
_FAMILIES: Mapping[str, tuple[Any, Mapping[str, tuple[str, Any]]]] = {
    **{model.hub_type: (model, {}) for model in (GPT2, Llama, Mistral, Mixtral)},
    "qwen2": (Llama, _QWEN | {"attention_bias": ("attention_bias", True)}),
    "qwen3": (Llama, _QWEN | {"head_width": ("head_dim", 128)}),
    "qwen3_moe": (Mixtral, _QWEN | _QWEN_EXPERTS),
}
_ASSUMED: Mapping[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "add_cross_attention": (False,),
    "use_sliding_window": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
}


def architecture_of(name: str) -> Architecture:
    """A preset, a config.json, or a folder or "owner/name" on the Hub that has one."""
    path = Path(name).expanduser()
    if name.lower() in PRESETS and not (path / "config.json").is_file():
        model, settings = PRESETS[name.lower()]
        return Architecture.of(model.config_class()(**settings))
    if path.suffix == ".json" or path.is_file():
        return Architecture.of(_config_in(HubFields.read(path)))
    if "/" not in name and not path.is_dir():
        [nearest] = difflib.get_close_matches(name.lower(), PRESETS, 1, cutoff=0)
        raise ValueError(
            f"{name!r} is not a config.json, a folder, an 'owner/name' or one of {', '.join(PRESETS)}; "
            f"the nearest is {nearest!r}."
        )
    if not (files := Source(name).files("config.json")):
        raise FileNotFoundError(f"{name} has no config.json.")
    return Architecture.of(_config_in(HubFields.read(files["config.json"])))


def _config_in(fields: HubFields) -> LanguageConfig:
    """Only the sizes are read, so a model can be planned that `from_pretrained` would refuse."""
    fields.take("model_type")
    model, renamed = _FAMILIES[fields.require("model_type", *_FAMILIES)]
    for name, assumed in _ASSUMED.items():
        fields.require(name, *assumed)
    config_class: type[GPT2Config | LlamaConfig] = model.config_class()
    kinds = typing.get_type_hints(config_class)
    names = {**model.hub_names, **renamed}
    if "experts" in names and "num_local_experts" in fields:  # transformers 5 saves Qwen's under Mixtral's name
        names["experts"] = model.hub_names["experts"]
    settings = {ours: fields.take(theirs, default, kinds[ours]) for ours, (theirs, default) in names.items()}
    if "use_sliding_window" in fields:  # Qwen states a window that it does not use
        settings.pop("window", None)
    if model is GPT2:
        settings["bias"] = True
    return config_class(**settings)
