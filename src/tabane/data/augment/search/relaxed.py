"""A policy whose choices, probabilities and magnitudes all have gradients."""

from __future__ import annotations

from tabane import nn
from tabane.data.augment.arguments import Sampling
from tabane.data.augment.draws import below, uniform
from tabane.data.augment.operations import OPERATIONS, random_signs
from tabane.data.augment.pixels import per_image
from tabane.data.augment.policy import Policy
from tabane.data.augment.search.space import SearchSpace
from tabane.tensors import functions as ops, random
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor

_TEMPERATURE = 0.05
_MARGIN = 0.01  # keeps a probability's logit, and so its gradient, finite


def _logit(p: Tensor) -> Tensor:
    return ops.log(p) - ops.log1p(-p)


class RelaxedPolicy(nn.Module):
    """Each step is a softmax mixture of all the operations, and each is gated by a relaxed Bernoulli draw.

    The parameters are (sub-policies, steps, operations). The images, and `sampling`'s fill, run from 0 to 1.
    """

    def __init__(self, space: SearchSpace, sampling: Sampling) -> None:
        super().__init__()
        shape = (space.sub_policies, space.steps, len(space.operations))
        self.space, self.sampling = space, sampling
        self.weights = nn.Parameter(random.uniform(shape, 0, _TEMPERATURE))
        self.probabilities = nn.Parameter(random.uniform(shape, 0.25, 0.75))
        self.magnitudes = nn.Parameter(random.uniform(shape, 0.25, 0.75))

    @compile
    def forward(self, images: Tensor) -> Tensor:
        chosen = below(images, self.space.sub_policies).reshape(-1)
        weights = ops.softmax(self.weights / _TEMPERATURE, axis=-1)[chosen]
        logits, magnitudes = _logit(self.probabilities)[chosen], self.magnitudes[chosen]
        noise = _logit(ops.maximum(uniform(images, count=self.space.steps), 1e-7)).reshape(len(images), -1, 1)
        shares = weights * ops.sigmoid((logits + noise) / _TEMPERATURE)
        for step in range(self.space.steps):
            before, signs = images, random_signs((len(images),), images)
            for i, name in enumerate(self.space.operations):
                after = OPERATIONS[name](before, magnitudes[:, step, i], signs, self.sampling)
                images = images + per_image(shares[:, step, i], images) * (after - before)
        return images

    def keep_in_range(self) -> None:
        self.probabilities.assign(ops.clip(self.probabilities, _MARGIN, 1 - _MARGIN))
        self.magnitudes.assign(ops.clip(self.magnitudes, 0, 1))

    def discrete(self) -> Policy:
        """The policy of each step's heaviest operation."""
        weights, probabilities, magnitudes = (
            x.numpy().reshape(self.space.size, -1) for x in (self.weights, self.probabilities, self.magnitudes)
        )
        return self.space.policy(
            (self.space.operations[i], probabilities[step, i], magnitudes[step, i])
            for step, i in enumerate(weights.argmax(-1))
        )
