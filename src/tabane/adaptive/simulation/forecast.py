"""From a solve's history to a bound on its error: a learned mean and deviation, and a calibrated number of those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane.adaptive.simulation.calibrated import failures_allowed
from tabane.adaptive.simulation.history import INCREMENT, History, features, next_look
from tabane.adaptive.simulation.network import Network, train
from tabane.ir.types import Array
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor

_LEVELS_PER_DECADE = 16
_WIDTHS = (48, 48, 4)  # the outputs: the mean at this look and at the next, then the logarithms of their deviations
_STEPS = 4000


class Forecast(NamedTuple):
    """Errors are in decades. Level i stands for the error 10^(-i/16)."""

    network: Network
    margins: Array  # for each level, the deviations to add to the mean
    least_ratio: float  # of error to increment: a solve whose increments are larger than it allows needs no forecast
    has_residuals: bool

    def bounds(self, looks: Array, level: int) -> Sequence[float] | None:
        """At the last look and at the next; None if the history is unlike those that were learned."""
        inputs = features(looks, np.array([len(looks) - 1]))
        if not self.network.in_range(inputs).all():
            return None
        means, deviations = _predicted(self.network, inputs)
        return list(means[0] + self.margins[level] * deviations[0])

    @classmethod
    def restored(cls, fields: Sequence[Any]) -> Forecast:
        return cls(Network.restored(fields[0]), np.array(fields[1]), *fields[2:])


def level_of(error: float) -> int:
    """The loosest that is no looser than the error."""
    return math.ceil(-math.log10(error) * _LEVELS_PER_DECADE - 1e-9)


def decades_of(level: Any) -> Any:
    return -level / _LEVELS_PER_DECADE


def learn_forecast(
    training: list[History], held_out: list[History], tightest: float, reliability: float, rng: np.random.Generator
) -> Forecast:
    examples = [_examples(history) for history in training if len(history.looks)]
    if not examples:
        raise ValueError("these solves end within a few iterations, which leaves a stopping rule nothing to save.")
    inputs, ratios = map(np.concatenate, zip(*examples))
    network = train(inputs, ratios, _gaussian_loss, _WIDTHS, 1, min(_STEPS, 4 * len(training)), rng)
    goals = decades_of(np.arange(level_of(tightest) + 1))
    needed = np.sort([_margins_needed(network, history, goals) for history in held_out], axis=0)
    margins = needed[-1 - failures_allowed(len(held_out), reliability)]
    return Forecast(network, margins, float(np.median(ratios[:, 1])), training[0].has_residuals)


def _look_iterations(history: History) -> Array:
    """Those of its looks, and of the one that would have come next."""
    iterations = [next_look(1)]
    for _ in history.looks:
        iterations.append(next_look(iterations[-1]))
    return np.array(iterations)


def _examples(history: History) -> tuple[Array, Array]:
    errors = np.log10(history.errors.take(_look_iterations(history) - 1, mode="clip"))
    inputs = features(history.looks, np.arange(len(history.looks)))
    return inputs, np.stack([errors[:-1], errors[1:]], axis=1) - inputs[:, INCREMENT, None]


def _gaussian_loss(outputs: Tensor, ratios: Tensor) -> Tensor:
    means, log_deviations = outputs[..., :2], outputs[..., 2:]
    return ops.mean(((means - ratios) * ops.exp(-log_deviations)) ** 2 / 2 + log_deviations)


def _predicted(network: Network, inputs: Array) -> tuple[Array, Array]:
    outputs = network(inputs)[0]
    return outputs[:, :2] + inputs[:, INCREMENT, None], np.exp(outputs[:, 2:])


def _margins_needed(network: Network, history: History, goals: Array) -> Array:
    """For each goal, the least margin under which no iteration of this solve would be stopped at too early."""
    if not len(history.looks):
        return np.zeros_like(goals)
    looks = _look_iterations(history)
    iterations = np.arange(looks[0], len(history.errors) + 1)
    rows = np.searchsorted(looks, iterations, side="right") - 1
    share = (iterations - looks[rows]) / np.diff(looks)[rows]
    predicted = _predicted(network, _examples(history)[0])
    means, deviations = (each[rows, 0] * (1 - share) + each[rows, 1] * share for each in predicted)
    too_early = np.log10(history.errors[iterations - 1]) > goals[:, None]
    needed: Array = np.max((goals[:, None] - means) / deviations, axis=1, where=too_early, initial=0)
    return needed
