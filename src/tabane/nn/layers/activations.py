"""Activations as Modules. `inplace` is accepted and has no effect: the compiler reuses memory by itself."""

from __future__ import annotations

from typing import Any

from tabane.nn import functional as F
from tabane.nn.functional.arguments import either
from tabane.nn.module import Module
from tabane.tensors.core import Tensor


class _Fixed(Module):
    """An activation with no settings."""

    def __init__(self, inplace: bool = False) -> None:
        pass


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None, *, axis: int | None = None) -> None:
        self.dim = either(type(self).__name__, dim, axis)


class ReLU(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.relu(input)


class ReLU6(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.relu6(input)


class SELU(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.selu(input)


class SiLU(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.silu(input)


class Mish(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.mish(input)


class Sigmoid(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.sigmoid(input)


class Tanh(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.tanh(input)


class LogSigmoid(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.logsigmoid(input)


class Softsign(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.softsign(input)


class Hardsigmoid(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.hardsigmoid(input)


class Hardswish(_Fixed):
    def forward(self, input: Any) -> Tensor:
        return F.hardswish(input)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, input: Any) -> Tensor:
        return F.leaky_relu(input, self.negative_slope)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, input: Any) -> Tensor:
        return F.elu(input, self.alpha)


class Hardtanh(Module):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Any) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Any) -> Tensor:
        return F.gelu(input, self.approximate)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Any) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class GLU(_AlongAxis):
    def forward(self, input: Any) -> Tensor:
        return F.glu(input, self.dim)


class Softmax(_AlongAxis):
    def forward(self, input: Any) -> Tensor:
        return F.softmax(input, self.dim)


class LogSoftmax(_AlongAxis):
    def forward(self, input: Any) -> Tensor:
        return F.log_softmax(input, self.dim)
