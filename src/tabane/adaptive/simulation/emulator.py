"""One trained state of a surrogate: an ensemble, and the calibrated limits within which it may answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tabane.adaptive.simulation.calibrated import failures_allowed
from tabane.adaptive.simulation.network import Network, train
from tabane.ir.types import Array
from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor

_MEMBERS = 3
_HIDDEN = (128, 128, 128)
_STEPS = (300, 4000)  # one for each example, within these limits
_COMPONENTS = 128
_GOOD_AT_THRESHOLD = 0.9
_SAMPLE = 1024  # examples, to find the principal components and to measure distances from


class Emulator(NamedTuple):
    """It predicts an output's log norm and its direction's principal components, where distance is relative error."""

    network: Network
    mean: Array  # of the log norm and the direction
    basis: Array  # from the network's outputs to those
    gain: float  # the network's outputs per unit of relative error
    landmarks: Array  # standardized training inputs, each followed by minus half its squared norm
    radius: float = math.inf  # the farthest that a familiar input is from the nearest landmark
    threshold: float = -1.0  # the most that the members may disagree; negative if no answer is reliable

    def familiar(self, x: Array) -> bool:
        return bool(self.network.in_range(x).all()) and self._distance(x) <= self.radius

    def _distance(self, x: Array) -> float:
        x = self.network.standardized(x)
        return math.sqrt(max(0, x @ x - 2 * (self.landmarks[:, :-1] @ x + self.landmarks[:, -1]).max()))

    def predict(self, x: Array) -> tuple[Array, float]:
        """The output, and the members' relative disagreement."""
        outputs = self.network(x[None])[:, 0]
        consensus = outputs.sum(0) / len(outputs)
        outputs -= consensus
        decoded = consensus @ self.basis + self.mean
        return np.exp(decoded[0]) * decoded[1:], math.sqrt(np.vdot(outputs, outputs) / len(outputs)) / self.gain

    def calibrated(self, inputs: Array, outputs: Array, tolerance: float, reliability: float) -> tuple[Self, int]:
        """With the widest threshold that these held-out calls prove, and how many of them it would have answered."""
        distances = [self._distance(x) for x in inputs if self.network.in_range(x).all()]
        limited = self._replace(radius=1.25 * float(np.quantile(distances or [0], 0.99)) + 0.01, threshold=-1.0)
        guesses = [(*self.predict(x), y) for x, y in zip(inputs, outputs) if limited.familiar(x)]
        trials = sorted((spread, relative_error(guess, y)) for guess, spread, y in guesses)
        # Many easy calls could pay for a few hopeless ones, until the inputs drift. So even an answer at the threshold
        # must be likely to be good.
        ratios = [error / (spread + 1e-12) for spread, error in trials if error < math.inf]
        ratio = np.quantile(ratios or [0], _GOOD_AT_THRESHOLD)
        ranked = [(spread, not error <= tolerance) for spread, error in trials if spread * ratio <= tolerance]
        # Tests in a fixed order that end at the first rejection need no correction for their number. Each is made at
        # the fewest calls that allow one more failure, and the last at all the calls.
        failures, allowed, answered = 0, -1, 0
        for count, (spread, failed) in enumerate(ranked, 1):
            failures += failed
            before, allowed = allowed, failures_allowed(count, reliability)
            if allowed > before or count == len(ranked):
                if failures > allowed:
                    break
                limited, answered = limited._replace(threshold=spread), count
        return limited, answered

    @classmethod
    def restored(cls, fields: Sequence[Any]) -> Emulator:
        network, mean, basis, gain, landmarks, *limits = fields
        return cls(Network.restored(network), np.array(mean), np.array(basis), gain, np.array(landmarks), *limits)


def relative_error(guess: Array, truth: Array) -> float:
    size = float(np.linalg.norm(truth))
    return float(np.linalg.norm(guess - truth)) / size if 0 < size < math.inf else math.inf


def learn_emulator(inputs: Array, outputs: Array, tolerance: float, rng: np.random.Generator) -> Emulator:
    """It answers nothing until it is calibrated. The outputs' norms must be finite and not 0."""
    norms = np.linalg.norm(outputs, axis=1, keepdims=True)
    encoded = np.hstack([np.log(norms), outputs / norms])
    mean = encoded.mean(0)
    encoded -= mean
    sample = rng.permutation(len(inputs))[:_SAMPLE]
    _, singular, axes = np.linalg.svd(encoded[sample], full_matrices=False)
    lost = np.cumsum(singular[::-1] ** 2)[::-1] / len(sample)  # by dropping each component and those after it
    axes = axes[: np.clip(np.sum(lost > (tolerance / 20) ** 2), 1, _COMPONENTS)]
    gain = 3 / max(math.sqrt(lost[0]), tolerance)
    steps = int(np.clip(len(inputs), *_STEPS))
    network = train(inputs, encoded @ axes.T * gain, _distance_loss, [*_HIDDEN, len(axes)], _MEMBERS, steps, rng)
    points = network.standardized(inputs[sample])
    landmarks = np.hstack([points, -np.sum(points**2, axis=1, keepdims=True) / 2])
    return Emulator(network, mean, (axes / gain).astype(np.float32), gain, landmarks)


def _distance_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return ops.mean(ops.sqrt(ops.sum((outputs - targets) ** 2, axis=-1) + 1e-6))
