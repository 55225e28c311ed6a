"""A pruned model's weights and sizes, which load into the architecture that it was cut from. See docs/formats.md."""

from __future__ import annotations

import os
from typing import Any

import tabane as tb
from tabane import Tensor, nn
from tabane.adaptive.pruning.graph import variables_of
from tabane.adaptive.pruning.resizing import Model, copied, sizes_of
from tabane.nn.loading import listed
from tabane.tensors.serialization import FormatError
from tabane.tensors.sharing import refuse_split
from tabane.tensors.variables import Variable

_FORMAT, _VERSION = "tabane.adaptive.pruned", 1


def pruned_state(model: nn.Module) -> dict[str, Any]:
    refuse_split("saving a pruned model", variables_of(model).values())
    weights = {name: x.detach() for name, x in variables_of(model).items()}
    sizes = {path: own for path, module in model.named_modules() if (own := sizes_of(module))}
    return {"format": _FORMAT, "version": _VERSION, "weights": weights, "sizes": sizes}


def restored(architecture: Model, state: Any, source: object) -> Model:
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise FormatError(f"{source} was not written by save_pruned; read it with tb.load.")
    if state.get("version") != _VERSION:
        raise FormatError(f"{source} has version {state.get('version')}, and this Tabane reads {_VERSION}; upgrade it.")
    weights, sizes = state.get("weights"), state.get("sizes")
    if not (isinstance(weights, dict) and isinstance(sizes, dict) and all(type(x) is dict for x in sizes.values())):
        raise FormatError(f"{source} is damaged: it lacks its weights or its sizes.")
    variables, modules = variables_of(architecture), dict(architecture.named_modules())

    def fits(name: str) -> bool:
        saved, whole = weights.get(name), variables.get(name)
        if not isinstance(saved, Tensor) or whole is None or saved.ndim != whole.ndim:
            return False
        return all(part <= size for part, size in zip(saved.shape, whole.shape))

    misfits = [name for name in {**variables, **weights} if not fits(name)]
    known = {(path, name) for path, module in modules.items() for name in sizes_of(module)}
    misfits += [f"{path}.{name}" for path, own in sizes.items() for name in own if (path, name) not in known]
    if misfits:
        raise ValueError(
            f"{source} was not cut from this {type(architecture).__name__}: {listed(misfits)} do not fit. "
            "Build the model as it was before pruning."
        )

    def value_of(name: str, like: Variable) -> Tensor:
        return tb.tensor(weights[name], like.dtype, like.device)

    model = copied(architecture, value_of)
    for path, module in model.named_modules():
        for name, size in sizes.get(path, {}).items():
            setattr(module, name, size)
    return model


def save_pruned(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Writes the weights, with the sizes that the modules state, in one atomic step."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"save_pruned takes a path and then an nn.Module, got a {type(model).__name__} for that.")
    tb.save(path, pruned_state(model))


def load_pruned(path: str | os.PathLike[str], architecture: Model) -> Model:
    """A new model, with the mode, dtypes and device of `architecture`: the unpruned model, with any weights."""
    if not isinstance(architecture, nn.Module):
        raise TypeError(f"load_pruned needs the unpruned nn.Module, got a {type(architecture).__name__}.")
    return restored(architecture, tb.load(path), path)
