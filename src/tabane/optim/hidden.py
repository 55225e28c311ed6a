"""Finds a model's hidden matrices, which Muon updates."""

from __future__ import annotations

from collections.abc import Iterable

from tabane import nn
from tabane.nn.layers.cells import Recurrent
from tabane.optim.optimizer import Group
from tabane.tensors.variables import Variable

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def muon_groups(model: nn.Module, head: nn.Module | None, adamw: Iterable[nn.Module | Variable]) -> list[Group]:
    """A group for each way in which the hidden matrices are laid out, and then one for AdamW."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Muon.for_model needs a Module, got a {type(model).__name__}; pass the model itself.")
    modules, parameters = list(model.modules()), list(model.parameters())
    first_convolution = [module for module in modules if isinstance(module, CONVOLUTIONS)][:1]
    others = _parameters_of([*(_head_of(model) if head is None else [head]), *first_convolution, *adamw])
    if strangers := others.difference(parameters):
        shapes = sorted(p.shape for p in strangers)
        raise ValueError(f"Muon.for_model needs head and adamw to be parts of the model; shapes {shapes} are not.")
    layouts: dict[Variable, tuple[bool, bool]] = {}
    for module in modules:
        for p in module.parameters(recurse=False):
            if _is_matrix_of(module, p):
                layouts[p] = isinstance(module, nn.MixtureOfExperts), bool(getattr(module, "transposed", False))
            else:
                others.add(p)  # even if it is tied to a hidden matrix
    hidden: dict[tuple[bool, bool], list[Variable]] = {}
    for p in parameters:
        if p not in others:
            hidden.setdefault(layouts[p], []).append(p)
    return [
        *({"params": found, "stacked": stacked, "transposed": turned} for (stacked, turned), found in hidden.items()),
        {"params": [p for p in parameters if p in others], "use_muon": False},
    ]


def _is_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def _is_matrix_of(module: nn.Module, parameter: Variable) -> bool:
    if isinstance(module, CONVOLUTIONS):
        return parameter.ndim > 2 and (module.groups == 1 or parameter.shape[1] > 1)  # not depthwise
    if isinstance(module, nn.MixtureOfExperts):
        return parameter.ndim == 3
    return parameter.ndim == 2 and (_is_linear(module) or isinstance(module, Recurrent | nn.MultiheadAttention))


def _head_of(model: nn.Module) -> list[nn.Module]:
    if isinstance(named := getattr(model, getattr(model, "head_name", ""), None), nn.Module):
        return [named]
    return [module for module in model.modules() if _is_linear(module) or isinstance(module, CONVOLUTIONS)][-1:]


def _parameters_of(parts: list[nn.Module | Variable]) -> set[Variable]:
    found: set[Variable] = set()
    for part in parts:
        if not isinstance(part, nn.Module | Variable):
            raise TypeError(f"Muon.for_model takes Modules and Parameters as head and adamw, got {part!r:.80}.")
        found.update(part.parameters() if isinstance(part, nn.Module) else [part])
    return found
