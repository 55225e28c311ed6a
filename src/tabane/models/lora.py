"""LoRA (Hu et al., 2022): training a low-rank update to each linear layer of a frozen model."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import tabane as tb
from tabane import Tensor, nn
from tabane.ir.types import widened
from tabane.models.gpt2 import Conv1D
from tabane.models.model import Model
from tabane.nn import functional as F
from tabane.nn.loading import listed

_Module = TypeVar("_Module", bound=nn.Module)


class LoRALinear(nn.Module):
    """base_layer(x) + alpha / rank · lora_B(lora_A(dropout(x))). The update starts at zero, in float32 or wider."""

    def __init__(self, base_layer: nn.Linear | Conv1D, rank: int, alpha: float, dropout: float) -> None:
        self.rank, self.alpha, self.dropout, self.training = rank, alpha, dropout, base_layer.training
        self.in_features, self.out_features = base_layer.in_features, base_layer.out_features
        weight = base_layer.weight
        self.base_layer = base_layer
        self.lora_A = nn.Linear(self.in_features, rank, False, weight.device, widened(weight.dtype))
        self.lora_B = nn.Linear(rank, self.out_features, False, weight.device, widened(weight.dtype))
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, input: Any) -> Tensor:
        y: Tensor = self.base_layer(input)
        update: Tensor = self.lora_B(self.lora_A(F.dropout(input, self.dropout, self.training)))
        return (y + self.alpha / self.rank * update).astype(y.dtype)

    @property
    def weight(self) -> Tensor:
        """The merged weight, so that code which reads a layer's weight also sees the update, and trains it."""
        base: Tensor = self.base_layer.weight
        with tb.autocast(enabled=False):
            update = self.alpha / self.rank * (self.lora_B.weight @ self.lora_A.weight)
        return (base + (update.T if isinstance(self.base_layer, Conv1D) else update)).astype(base.dtype)

    @property
    def bias(self) -> Any:
        return self.base_layer.bias


def add_lora(
    model: _Module,
    rank: int = 8,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Iterable[str] | None = None,
) -> _Module:
    """Freezes the model, and gives its linear layers adapters to train. It changes `model`, and returns it.

    Args:
        alpha: the update is scaled by alpha / rank. The default is the rank.
        targets: the layers, each by the end of its path, as in "q_proj" or "layers.0.mlp.up_proj". The default is all
            but the output layer, layers with tied weights, and Mamba's dt_proj and out_proj, which peft cannot adapt.
    """
    layers = linear_layers(model)
    if targets is None:
        paths = _usual_targets(model, layers)
    else:
        ends = [targets] if isinstance(targets, str) else list(targets)
        found = {end: [path for path in layers if ends_with(path, end)] for end in ends}
        if unknown := [end for end in ends if not found[end]]:
            names = dict.fromkeys(path.rpartition(".")[2] for path in layers)
            raise ValueError(f"add_lora found no linear layer {listed(unknown)}; the model has {listed(names, 20)}.")
        paths = [path for path in layers if any(path in matches for matches in found.values())]
    attach(model, new_adapters(model, paths, rank, rank if alpha is None else alpha, dropout))
    return model


def merge_lora(model: _Module) -> _Module:
    """Adds each update to its layer's weight and removes the adapters. The weights stay frozen."""
    for path, adapter in adapters_of(model, "merge_lora").items():
        with tb.no_grad():
            merged = adapter.weight
        tb.eval(merged)  # one at a time, so that each old weight is freed
        adapter.base_layer.weight.assign(merged)
        _put(model, path, adapter.base_layer)
    return model


def ends_with(path: str, end: str) -> bool:
    return f".{path}".endswith(f".{end}")


def adapters_of(model: nn.Module, caller: str) -> dict[str, LoRALinear]:
    if found := {path: x for path, x in model.named_modules() if isinstance(x, LoRALinear)}:
        return found
    raise ValueError(f"{caller} found no adapters in this {type(model).__name__}; call add_lora or load_lora first.")


def linear_layers(model: nn.Module) -> dict[str, Any]:
    modules = dict(model.named_modules())
    if any(isinstance(x, LoRALinear) for x in modules.values()):
        raise ValueError(f"this {type(model).__name__} already has adapters; call merge_lora first.")
    return {path: x for path, x in modules.items() if path and isinstance(x, nn.Linear | Conv1D)}


def new_adapters(model: nn.Module, paths: list[str], rank: int, alpha: float, dropout: float) -> dict[str, LoRALinear]:
    """The model is not changed yet."""
    if not (isinstance(rank, int) and rank > 0 and 0 < alpha < math.inf and 0 <= dropout < 1):
        raise ValueError(
            "LoRA needs a whole rank of 1 or more, a positive alpha and a dropout from 0 to below 1, "
            f"got {rank}, {alpha} and {dropout}."
        )
    if not paths:
        raise ValueError(f"LoRA found no layer to adapt in this {type(model).__name__}; name some with targets=.")
    layers, tied = linear_layers(model), _tied(model)
    if shared := [path for path in paths if id(layers[path].weight) in tied]:
        raise ValueError(
            f"LoRA cannot adapt {listed(shared)}: merging would also change the weight that it is tied to."
        )
    return {path: LoRALinear(layers[path], rank, alpha, dropout) for path in paths}


def attach(model: nn.Module, adapters: dict[str, LoRALinear]) -> None:
    model.requires_grad_(False).zero_grad()
    for path, adapter in adapters.items():
        _put(model, path, adapter)


def _put(model: nn.Module, path: str, layer: nn.Module) -> None:
    *parents, name = path.split(".")
    setattr(functools.reduce(getattr, parents, model), name, layer)


def _tied(model: nn.Module) -> set[int]:
    names = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in names.items() if count > 1}


def _usual_targets(model: nn.Module, layers: dict[str, Any]) -> list[str]:
    mambas = [path for path, x in model.named_modules() if isinstance(x, nn.Mamba)]
    skipped = {f"{path}.{name}" for path in mambas for name in ("dt_proj", "out_proj")}
    skipped |= {model.head_name} if isinstance(model, Model) else set()
    tied = _tied(model)
    return [path for path, layer in layers.items() if path not in skipped and id(layer.weight) not in tied]
