"""A linear warm-up, followed by a decay. The first step already has a rate above zero."""

from __future__ import annotations

from collections.abc import Iterable

from tabane.optim.lr_scheduler import curves
from tabane.optim.lr_scheduler.base import LRScheduler, Scheduled
from tabane.optim.optimizer import check_count, check_range


class _Warmup(LRScheduler):
    _from_initial_lr = True

    def __init__(self, optimizer: Scheduled, warmup_steps: int) -> None:
        check_count("warmup_steps", warmup_steps)
        self.warmup_steps = warmup_steps
        super().__init__(optimizer)

    def lr_at(self, step: int, base: float) -> float:
        return base * (step + 1) / self.warmup_steps if step < self.warmup_steps else base * self._decay(step)

    def _decay(self, step: int) -> float:
        raise NotImplementedError


class _WarmupToFloor(_Warmup):
    def __init__(self, optimizer: Scheduled, warmup_steps: int, total_steps: int, final_ratio: float = 0.0) -> None:
        check_count("warmup_steps", warmup_steps)
        check_count(f"total_steps, which includes the {warmup_steps} warmup_steps,", total_steps, warmup_steps)
        check_range("final_ratio", final_ratio)
        self.total_steps, self.final_ratio = total_steps, final_ratio
        super().__init__(optimizer, warmup_steps)

    def _progress(self, step: int) -> float:
        return min((step + 1 - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1), 1)


class WarmupCosineLR(_WarmupToFloor):
    """Update number `warmup_steps` has the full rate. A cosine takes it to `final_ratio` of that at `total_steps`."""

    def _decay(self, step: int) -> float:
        return curves.cosine(1, self.final_ratio, self._progress(step))


class WarmupLinearLR(_WarmupToFloor):
    """Update number `warmup_steps` has the full rate. A line takes it to `final_ratio` of that at `total_steps`."""

    def _decay(self, step: int) -> float:
        return curves.linear(1, self.final_ratio, self._progress(step))


class WarmupStepLR(_Warmup):
    """Update number `warmup_steps` has the full rate. `milestones`, counted from the start, multiply it by `gamma`."""

    def __init__(self, optimizer: Scheduled, warmup_steps: int, milestones: Iterable[int], gamma: float = 0.1) -> None:
        check_range("gamma", gamma)
        self.milestones, self.gamma = sorted(curves.checked_milestones(milestones)), gamma
        super().__init__(optimizer, warmup_steps)

    def _decay(self, step: int) -> float:
        return curves.staircase(self.milestones, self.gamma, step)
