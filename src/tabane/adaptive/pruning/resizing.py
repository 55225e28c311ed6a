"""Copying a model with smaller weights, and bringing the sizes that its layers state in line with them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from tabane import Tensor, nn
from tabane.adaptive.pruning.graph import variables_of
from tabane.ir.types import Array
from tabane.models.gpt2 import Conv1D
from tabane.optim.hidden import CONVOLUTIONS
from tabane.tensors.sharing import refuse_split
from tabane.tensors.variables import Variable

Model = TypeVar("Model", bound=nn.Module)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def copied(model: Model, value_of: Callable[[str, Variable], Tensor] = lambda name, x: x.detach()) -> Model:
    """A deep copy, with ties kept, that is not sharded. Its Parameters and buffers have these values."""
    variables, replaced = variables_of(model), dict[int, Any]()
    refuse_split("pruning", variables.values())
    for name, x in variables.items():
        replaced[id(x)] = new = object.__new__(type(x))
        Variable.__init__(new, value_of(name, x), x.is_trained)
        if isinstance(x, nn.Buffer):
            replaced[id(x)].persistent = x.persistent
    return copy.deepcopy(model, replaced)


def sizes_of(module: nn.Module) -> dict[str, int | tuple[int, ...]]:
    """The attributes that could be sizes."""
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) is int or (type(value) is tuple and all(type(each) is int for each in value))
    }


def layer_sizes(layer: Any, kept_rows: Array | None = None) -> dict[str, Any]:
    """The attributes of a built-in layer that follow from its weights. `kept_rows` is a mask of the former axis 0."""

    def remaining(groups: int) -> int:
        return groups if kept_rows is None else int(kept_rows.reshape(groups, -1).any(1).sum())

    own = {name: x.shape for name, x in vars(layer).items() if isinstance(x, Variable)}
    if isinstance(layer, nn.MultiheadAttention):
        shapes = (own.get("in_proj_weight") or own[f"{each}_proj_weight"] for each in "qkv")
        return {name: shape[1] for name, shape in zip(("embed_dim", "kdim", "vdim"), shapes)}
    if isinstance(layer, nn.MixtureOfExperts):
        return {"hidden": own["w1"][1]}
    if not (shape := own.get("weight") or own.get("running_mean")):
        return {}
    order = -1 if getattr(layer, "transposed", False) else 1
    if isinstance(layer, CONVOLUTIONS):
        groups = remaining(layer.groups)
        return dict(zip(("out_channels", "in_channels")[::order], (shape[0], shape[1] * groups)), groups=groups)
    if isinstance(layer, nn.GroupNorm):
        return {"num_channels": shape[0], "num_groups": remaining(layer.num_groups)}
    if isinstance(layer, _NORMS):
        return {"num_features": shape[0]}
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return {"normalized_shape": shape}
    if isinstance(layer, nn.Embedding):
        return {"num_embeddings": shape[0], "embedding_dim": shape[1]}
    is_linear = isinstance(layer, nn.Linear | Conv1D)
    return dict(zip(("out_features", "in_features")[::order], shape)) if is_linear else {}
