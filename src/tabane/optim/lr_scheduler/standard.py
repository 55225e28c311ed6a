"""PyTorch's simple schedules, and a sequence of schedules."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence

from tabane.optim.lr_scheduler import curves
from tabane.optim.lr_scheduler.base import LRScheduler, Scheduled, groups_of, per_group
from tabane.optim.optimizer import Group, check_count, check_range

_Factor = Callable[[int], float]


class LambdaLR(LRScheduler):
    """Multiplies the rate by `lr_lambda(step)`. There may be one function for each group."""

    _from_initial_lr = True

    def __init__(self, optimizer: Scheduled, lr_lambda: _Factor | Sequence[_Factor], last_epoch: int = -1) -> None:
        self.lr_lambdas: list[_Factor] = per_group("lr_lambda", lr_lambda, optimizer)
        self._is_shared = callable(lr_lambda)
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, bases: list[float]) -> list[Group]:
        factors = itertools.cycle(self.lr_lambdas) if self._is_shared else self.lr_lambdas
        return [{"lr": base * factor(step)} for base, factor in zip(bases, factors)]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Scheduled, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        check_count("step_size", step_size, 1)
        check_range("gamma", gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def lr_at(self, step: int, base: float) -> float:
        return base * self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Scheduled, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Scheduled, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        check_range("gamma", gamma)
        self.milestones, self.gamma = sorted(curves.checked_milestones(milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def lr_at(self, step: int, base: float) -> float:
        return base * curves.staircase(self.milestones, self.gamma, step)


class ConstantLR(LRScheduler):
    """Multiplies the rate by `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Scheduled, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        check_range("factor", factor)
        check_count("total_iters", total_iters)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def lr_at(self, step: int, base: float) -> float:
        return base * self.factor if step < self.total_iters else base


class LinearLR(LRScheduler):
    """Multiplies the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Scheduled,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        check_range("start_factor", start_factor)
        check_range("end_factor", end_factor)
        check_count("total_iters", total_iters, 1)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def lr_at(self, step: int, base: float) -> float:
        return base * curves.linear(self.start_factor, self.end_factor, min(step / self.total_iters, 1))


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine, which reaches `eta_min` after `T_max` steps, and then rises again."""

    def __init__(self, optimizer: Scheduled, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        check_count("T_max", T_max, 1)
        check_range("eta_min", eta_min)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def lr_at(self, step: int, base: float) -> float:
        return curves.cosine(base, self.eta_min, step / self.T_max)


class SequentialLR(LRScheduler):
    """Goes on to the next of the `schedulers` at each of the `milestones`. Each starts from its own step 0."""

    _from_initial_lr = True

    def __init__(
        self, optimizer: Scheduled, schedulers: Iterable[LRScheduler], milestones: Iterable[int], last_epoch: int = -1
    ) -> None:
        self.schedulers, self.milestones = list(schedulers), curves.checked_milestones(milestones)
        if len(self.schedulers) != len(self.milestones) + 1 or self.milestones != sorted(self.milestones):
            raise ValueError(
                "SequentialLR needs a milestone between each two schedulers, in rising order; "
                f"got {len(self.schedulers)} schedulers and the milestones {self.milestones}."
            )
        if any(each.optimizer.param_groups is not groups_of(optimizer) for each in self.schedulers):
            raise ValueError("SequentialLR needs schedulers that were made for its own optimizer.")
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, bases: list[float]) -> list[Group]:
        index = bisect.bisect_right(self.milestones, step)
        return self.schedulers[index].settings_at(step - [0, *self.milestones][index], bases)
