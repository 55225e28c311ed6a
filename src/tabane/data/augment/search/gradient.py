"""Faster AutoAugment (Hataya et al., 2020): a relaxed policy learns to fool a Wasserstein critic, and keep labels."""

from __future__ import annotations

import math

from tabane import nn
from tabane.data.augment.arguments import Sampling, fill_of
from tabane.data.augment.draws import uniform
from tabane.data.augment.operations import OPERATIONS
from tabane.data.augment.pixels import white
from tabane.data.augment.policy import Policy
from tabane.data.augment.search.relaxed import RelaxedPolicy
from tabane.data.augment.search.space import SearchSpace
from tabane.data.augment.search.task import Report, Task
from tabane.nn.functional import cross_entropy, leaky_relu
from tabane.nn.functional.arguments import check_sizes
from tabane.optim import Adam, Optimizer
from tabane.tensors import functions as ops
from tabane.tensors.autodiff import grad
from tabane.tensors.core import Tensor

_BETAS = (0.0, 0.999)
_WIDTH = 128


class _Critic(nn.Module):
    """Strided convolutions down to 4 × 4 or less, and two heads. It has no batch norm, which the penalty forbids."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.convolutions = nn.ModuleList()
        while max(height, width) > 4:
            wider = min(16 << len(self.convolutions), _WIDTH)
            self.convolutions.append(nn.Conv2d(channels, wider, 3, stride=2, padding=1))
            channels, height, width = wider, (height + 1) // 2, (width + 1) // 2
        self.hidden = nn.Linear(channels * height * width, _WIDTH)
        self.classifier, self.score = nn.Linear(_WIDTH, classes), nn.Linear(_WIDTH, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = 2 * x - 1
        for convolution in self.convolutions:
            x = leaky_relu(convolution(x), 0.2)
        features = leaky_relu(self.hidden(x.reshape(len(x), -1)), 0.2)
        return self.classifier(features), self.score(features)


def _penalty(critic: nn.Module, real: Tensor, augmented: Tensor) -> Tensor:
    """Holds the score's slope near 1 between the two (Gulrajani et al., 2017)."""
    slopes = grad(lambda x: critic(x)[1].sum())(real + uniform(real) * (augmented - real))
    return ops.square(ops.sqrt(ops.square(slopes).sum((1, 2, 3)) + 1e-12) - 1).mean()


def _descend(optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def search_by_gradient(
    task: Task,
    space: SearchSpace | None = None,
    *,
    updates: int = 2000,
    lr: float = 1e-3,
    critic: nn.Module | None = None,
    critic_lr: float = 1e-3,
    classification_weight: float = 0.1,
    penalty_weight: float = 10.0,
    report: Report | None = None,
) -> Policy:
    """Trains a policy and a critic in turn, on `updates` batches. Of the task, it uses only the data and batch size.

    The policy lessens the critic's estimate of the Wasserstein distance from augmented to held-out images, plus
    `classification_weight` times the critic's cross-entropy on them. A `critic` of your own maps float images to
    (logits, scores), and must treat them one by one. `report` is called with the policy and distance at each update.
    """
    check_sizes("search_by_gradient", updates=updates)
    space = space or SearchSpace()
    source, target = task.split()
    for name in space.operations:
        OPERATIONS[name].check("search_by_gradient", source.rows(slice(1)).inputs())
    if critic is None:
        critic = _Critic(source.images.shape[1:], int(max(source.labels.max(), target.labels.max())) + 1)
    fill = tuple(value / white(source.images.dtype) for value in fill_of("SearchSpace", space.fill))
    policy = RelaxedPolicy(space, Sampling("bilinear", fill))
    policy_optimizer = Adam(policy.parameters(), lr=lr, betas=_BETAS)
    critic_optimizer = Adam(critic.parameters(), lr=critic_lr, betas=_BETAS)
    for update in range(1, updates + 1):
        batch, held_out = source.sample(task.batch_size), target.sample(task.batch_size)
        augmented, real = policy(batch.inputs()), held_out.inputs()

        (real_logits, real_scores), (_, scores) = critic(real), critic(augmented.detach())
        distance = real_scores.mean() - scores.mean()
        classification = classification_weight * cross_entropy(real_logits, held_out.labels)
        penalty = penalty_weight * _penalty(critic, real, augmented.detach())
        _descend(critic_optimizer, classification + penalty - distance)
        if not math.isfinite(estimate := distance.item()):
            raise FloatingPointError(
                f"search_by_gradient's distance is {estimate} at update {update}; lower critic_lr."
            )

        logits, scores = critic(augmented)
        _descend(policy_optimizer, classification_weight * cross_entropy(logits, batch.labels) - scores.mean())
        policy.keep_in_range()
        if report:
            report(policy.discrete(), estimate)
    return policy.discrete()
