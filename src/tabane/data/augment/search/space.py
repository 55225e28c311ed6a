"""The policies that a search chooses among."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tabane.data.augment.arguments import Numbers, Sampling, one_of
from tabane.data.augment.operations import OPERATIONS
from tabane.data.augment.policy import Policy, Step
from tabane.nn.functional.arguments import check_sizes


@dataclass(frozen=True)
class SearchSpace:
    """Policies of `sub_policies` sub-policies, each of `steps` steps. A step may be any of `operations`."""

    operations: Sequence[str] = tuple(OPERATIONS)
    sub_policies: int = 5
    steps: int = 2
    fill: Numbers | None = None

    def __post_init__(self) -> None:
        check_sizes("SearchSpace", sub_policies=self.sub_policies, steps=self.steps)
        if isinstance(self.operations, str) or not 0 < len(self.operations) == len(set(self.operations)):
            raise ValueError(f"SearchSpace needs a list of distinct operations, got {self.operations!r}.")
        for name in self.operations:
            one_of("Each of SearchSpace's operations", name, list(OPERATIONS))
        Sampling.of("SearchSpace", "bilinear", self.fill)

    @property
    def size(self) -> int:
        """The number of steps in a policy."""
        return self.sub_policies * self.steps

    def policy(self, decisions: Iterable[tuple[str, float, float]]) -> Policy:
        """The policy with these steps, one sub-policy after another. Interpolation is bilinear."""
        steps = [Step(name, p, magnitude if OPERATIONS[name].has_magnitude else 0) for name, p, magnitude in decisions]
        return Policy([steps[i : i + self.steps] for i in range(0, len(steps), self.steps)], "bilinear", self.fill)

    def union_of_best(self, scored: Iterable[tuple[float, Policy]], keep: int) -> Policy:
        """All the sub-policies of the `keep` policies with the highest scores."""
        return self.union(policy for _, policy in sorted(scored, key=lambda pair: -pair[0])[:keep])

    def union(self, policies: Iterable[Policy]) -> Policy:
        return self.policy(step for policy in policies for steps in policy.sub_policies for step in steps)
