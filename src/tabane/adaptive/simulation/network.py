"""Small ensembles of regressors. Tabane trains them; NumPy runs them, which leaves the caller's pending work alone."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane import nn, optim
from tabane.ir.types import Array
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]

_BATCH = 256
_RATE = 0.01
_RANGE_MARGIN = 0.25  # of a feature's range in training, on each side


class Network(NamedTuple):
    centre: Array
    scale: Array
    low: Array  # of the inputs that are in range
    high: Array
    weights: Sequence[Array]  # each layer's matrix and then its bias, with the members on the first axis

    def standardized(self, inputs: Array) -> Array:
        return np.asarray((inputs - self.centre) / self.scale, np.float32)

    def in_range(self, inputs: Array) -> Array:
        """For each feature; NaN is not."""
        return (self.low <= inputs) & (inputs <= self.high)

    def __call__(self, inputs: Array) -> Array:
        """From (examples, features) to (members, examples, outputs)."""
        outputs: Array = _forward(self.weights, self.standardized(inputs), np.tanh)
        return outputs

    @classmethod
    def restored(cls, fields: Sequence[Any]) -> Network:
        """From the plain tuple that `tb.load` gives."""
        centre, scale, low, high = map(np.array, fields[:-1])
        return cls(centre, scale, low, high, [np.array(each) for each in fields[-1]])


def _forward(weights: Sequence[Any], x: Any, tanh: Callable[[Any], Any]) -> Any:
    for matrix, bias in zip(weights[:-2:2], weights[1::2]):
        x = x @ matrix + bias
        x = x + x * tanh(x)  # SiLU, rescaled into a form that cannot overflow
    return x @ weights[-2] + weights[-1]


def train(
    inputs: Array, targets: Array, loss: Loss, widths: Sequence[int], members: int, steps: int, rng: np.random.Generator
) -> Network:
    """`widths` are those of the hidden layers and the output. Each member has its own start and its own batches."""
    low, high = inputs.min(0), inputs.max(0)
    margin = _RANGE_MARGIN * (high - low)
    network = Network(inputs.mean(0), np.where(high > low, inputs.std(0), 1), low - margin, high + margin, [])
    start = []
    for before, after in itertools.pairwise([inputs.shape[1], *widths]):
        start += [rng.normal(0, 0.5 * before**-0.5, (members, before, after)), np.zeros((members, 1, after))]
    start[-2] *= 0.1
    # An empty context has the default modes, whether the caller is under no_grad, autocast or any other.
    weights = contextvars.Context().run(_descend, start, network.standardized(inputs), targets, loss, steps, rng)
    return network._replace(weights=weights)


def _descend(
    start: list[Array], inputs: Array, targets: Array, loss: Loss, steps: int, rng: np.random.Generator
) -> list[Array]:
    weights = [nn.Parameter(each) for each in start]
    groups = [{"params": weights[::2], "stacked": True}, {"params": weights[1::2], "use_muon": False}]
    optimizer = optim.Muon(groups, momentum=0.9, weight_decay=0.03)
    targets = targets.astype(np.float32)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = _RATE * (1 - step / steps)
        rows = rng.integers(len(inputs), size=(len(start[0]), _BATCH))
        optimizer.zero_grad()
        loss(_forward(weights, ops.tensor(inputs[rows]), ops.tanh), ops.tensor(targets[rows])).backward()
        optimizer.step()
    return [np.array(each) for each in weights]
