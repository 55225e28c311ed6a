"""Linear, Embedding, LayerNorm, Dropout, and the layers that only pass values on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from tabane.ir.errors import ShapeError
from tabane.nn import functional as F, init
from tabane.nn.functional.arguments import check_probability
from tabane.nn.functional.layers import padding_row
from tabane.nn.module import Module
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import shape_of
from tabane.tensors.variables import Parameter


def blank(shape: Any, dtype: Any, device: Any) -> Parameter:
    """A Parameter for `reset_parameters` to fill. Its zeros are lazy, so they are never stored."""
    return Parameter(ops.zeros(shape, dtype, device))


def reset_uniform(fan_in: int, weight: Parameter, bias: Parameter | None) -> None:
    """Fills both uniformly in ±1/√fan_in."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    init.uniform_(weight, -bound, bound)
    if bias is not None:
        init.uniform_(bias, -bound, bound)


class Identity(Module):
    """Returns its input. It accepts any settings, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`. For one example or a hidden batch, use Flatten(0)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Tensor:
        return ops.flatten(input, self.start_dim, self.end_dim)


class Linear(Module):
    """x @ weight.T + bias, from (..., in_features) to (..., out_features). Both start uniform in ±1/√in_features."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = blank((out_features, in_features), dtype, device)
        self.bias = blank(out_features, dtype, device) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(self.in_features, self.weight, self.bias)

    def forward(self, input: Any) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Embedding(Module):
    """A table from ids (...) to vectors (..., embedding_dim), which start standard normal.

    Row `padding_idx` starts at zero and gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        self.weight = blank((num_embeddings, embedding_dim), dtype, device)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> Self:
        weight = Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise ShapeError(f"from_pretrained needs a table (rows, width), got shape {weight.shape}.")
        layer = cls(weight.shape[0], weight.shape[1], padding_idx)
        layer.weight = weight
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.assign(self.weight.detach().at[self.padding_idx].set(0))

    def forward(self, input: Any) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)


class Affine(Module):
    """The base of the norms, whose optional `weight` starts at 1 and `bias` at 0."""

    def __init__(self, shape: Any, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        self.weight = blank(shape, dtype, device) if affine else None
        self.bias = blank(shape, dtype, device) if affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(Affine):
    """Gives the last axes, `normalized_shape`, mean 0 and variance 1, then applies a learned scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = shape_of("LayerNorm", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the others up. `inplace` has no effect."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability("Dropout's p", p)
        self.p = p

    def forward(self, input: Any) -> Tensor:
        return F.dropout(input, self.p, self.training)
