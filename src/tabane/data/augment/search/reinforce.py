"""AutoAugment's search (Cubuk et al., 2019): a recurrent controller learns which policies train good models."""

from __future__ import annotations

from tabane import nn
from tabane.data.augment.policy import Policy
from tabane.data.augment.search.space import SearchSpace
from tabane.data.augment.search.task import Report, Task
from tabane.nn.functional.arguments import check_sizes
from tabane.optim import Adam
from tabane.tensors import functions as ops, random
from tabane.tensors.core import Tensor

_PROBABILITIES, _MAGNITUDES = 11, 10  # evenly spaced from 0 to 1
_WIDTH, _EMBEDDING = 100, 32
_BASELINE_DECAY = 0.95


class _Controller(nn.Module):
    """An LSTM that decides each step's operation, probability and magnitude in turn, and reads its last decision."""

    def __init__(self, space: SearchSpace) -> None:
        super().__init__()
        options = (len(space.operations), _PROBABILITIES, _MAGNITUDES)
        self.space, self.cell = space, nn.LSTMCell(_EMBEDDING, _WIDTH)
        self.start = nn.Parameter(random.normal(_EMBEDDING))
        self.heads = nn.ModuleList(nn.Linear(_WIDTH, count) for count in options)
        self.embeddings = nn.ModuleList(nn.Embedding(count, _EMBEDDING) for count in options)

    def forward(self, count: int) -> tuple[list[Policy], Tensor, Tensor]:
        """`count` policies, with each one's log-probability and the entropy of its decisions."""
        x, state = ops.broadcast_to(self.start, (count, _EMBEDDING)), None
        log_probability, entropy, decisions = ops.zeros(count), ops.zeros(count), []
        for _ in range(self.space.size):
            for head, embedding in zip(self.heads, self.embeddings):
                state = self.cell(x, state)
                scores = ops.log_softmax(head(state[0]), axis=-1)
                decisions.append(random.categorical(scores))
                log_probability += ops.take_along_axis(scores, decisions[-1][:, None])[:, 0]
                entropy -= (ops.exp(scores) * scores).sum(-1)
                x = embedding(decisions[-1])
        names = self.space.operations
        policies = [
            self.space.policy((names[i], p / (_PROBABILITIES - 1), m / (_MAGNITUDES - 1)) for i, p, m in steps)
            for steps in ops.stack(decisions, axis=1).reshape(count, -1, 3).tolist()
        ]
        return policies, log_probability, entropy


def search_by_reinforce(
    task: Task,
    space: SearchSpace | None = None,
    *,
    updates: int = 100,
    samples: int = 8,
    keep: int = 5,
    lr: float = 3e-3,
    entropy_weight: float = 1e-3,
    report: Report | None = None,
) -> Policy:
    """Trains a model under each of `updates` × `samples` policies, and joins the `keep` most accurate.

    The controller learns by REINFORCE from each group of `samples`. Its reward is the validation accuracy, less a
    moving average. `report` is called with each policy and its accuracy.
    """
    check_sizes("search_by_reinforce", updates=updates, samples=samples, keep=keep)
    space = space or SearchSpace()
    train, validation = task.split()
    controller = _Controller(space)
    optimizer = Adam(controller.parameters(), lr=lr)
    scored: list[tuple[float, Policy]] = []
    baseline = None
    for _ in range(updates):
        policies, log_probability, entropy = controller(samples)
        for policy in policies:
            _, accuracy = task.evaluate(task.fit(train, policy), validation)
            scored.append((accuracy, policy))
            if report:
                report(policy, accuracy)
        rewards = [accuracy for accuracy, _ in scored[-samples:]]
        if baseline is None:
            baseline = sum(rewards) / samples
        optimizer.zero_grad()
        (-((ops.tensor(rewards) - baseline) * log_probability + entropy_weight * entropy).mean()).backward()
        optimizer.step()
        baseline += (1 - _BASELINE_DECAY**samples) * (sum(rewards) / samples - baseline)
    return space.union_of_best(reversed(scored), keep)  # among equals, the controller's later choices win
