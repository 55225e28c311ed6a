"""Fast AutoAugment (Lim et al., 2019): a policy is good if a model that never saw it still knows its images."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tabane.data.augment.operations import OPERATIONS
from tabane.data.augment.policy import Policy
from tabane.data.augment.search.space import SearchSpace
from tabane.data.augment.search.task import Report, Task
from tabane.data.extras import from_extra
from tabane.nn.functional.arguments import check_sizes
from tabane.tensors import random


def _new_study() -> Any:
    optuna = from_extra("optuna", "search")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=int(random.randint((), 0, 2**32).item())))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _suggestions(trial: Any, space: SearchSpace) -> Iterator[tuple[str, float, float]]:
    for i in range(space.size):
        name = trial.suggest_categorical(f"operation {i}", tuple(space.operations))
        magnitude = trial.suggest_float(f"magnitude {i}", 0, 1) if OPERATIONS[name].has_magnitude else 0
        yield name, trial.suggest_float(f"probability {i}", 0, 1), magnitude


def search_by_density(
    task: Task,
    space: SearchSpace | None = None,
    *,
    folds: int = 5,
    rounds: int = 2,
    trials: int = 200,
    keep: int = 10,
    report: Report | None = None,
) -> Policy:
    """Trains only `folds` models, without augmentation, each on held-out examples.

    For each model, Optuna's TPE sampler looks `rounds` times, in `trials` trials, for policies under which the other
    examples have a low loss. The best `keep` of every round are joined. `report` is called with each policy and its
    loss.
    """
    check_sizes("search_by_density", folds=folds, rounds=rounds, trials=trials, keep=keep)
    space = space or SearchSpace()
    found = []
    for _ in range(folds):
        studies = [_new_study() for _ in range(rounds)]
        source, target = task.split()
        model = task.fit(target)
        for study in studies:
            scored = []
            for _ in range(trials):
                trial = study.ask()
                policy = space.policy(_suggestions(trial, space))
                loss, _ = task.evaluate(model, source, policy)
                study.tell(trial, loss)
                scored.append((-loss, policy))
                if report:
                    report(policy, loss)
            found.append(space.union_of_best(scored, keep))
    return space.union(found)
