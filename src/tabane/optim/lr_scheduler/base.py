"""The base class of schedules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from tabane.optim.optimizer import Group, Optimizer, check_count, check_range
from tabane.optim.sam import SAM

Scheduled = Optimizer | SAM
_Setting = TypeVar("_Setting")


class LRScheduler:
    """Sets each group's learning rate when it is made, and at each `step()`. Call that after the optimizer's.

    A subclass defines `lr_at`. The rates depend only on the count, so a resumed schedule gives the same bits.

    Attributes:
        last_epoch: how often `step()` has been called.
        base_lrs: each group's rate, before the schedule.
    """

    _from_initial_lr: ClassVar[bool] = False  # rather than from where an earlier schedule has left the rate

    def __init__(self, optimizer: Scheduled, last_epoch: int = -1) -> None:
        groups = groups_of(optimizer)
        check_count("last_epoch", last_epoch, -1)
        if last_epoch >= 0 and any("initial_lr" not in group for group in groups):
            raise ValueError("last_epoch needs 'initial_lr' in each group; load the optimizer's state first.")
        self.optimizer = optimizer
        initial = list(map(_initial_lr, groups))
        restarts = self._from_initial_lr or last_epoch >= 0
        self._move_to(last_epoch + 1, initial if restarts else [float(group["lr"]) for group in groups])
        for group, lr in zip(groups, initial):
            group["initial_lr"] = lr

    def lr_at(self, step: int, base: float) -> float:
        """The rate after `step` calls of `step()`, for a group whose own rate is `base`."""
        raise NotImplementedError(f"{type(self).__name__} must define lr_at(step, base).")

    def settings_at(self, step: int, bases: list[float]) -> list[Group]:
        """What to set in each group. A schedule overrides this if groups differ, or it sets more than the rate."""
        return [{"lr": self.lr_at(step, base)} for base in bases]

    def step(self) -> None:
        """A group that was added since the last call joins now, with its own rate as its base."""
        rates, known = [group["lr"] for group in self.optimizer.param_groups], len(self._last_lr)
        if rates[:known] != self._last_lr:
            raise RuntimeError(
                f"{type(self).__name__} left the groups' rates at {self._last_lr}, and they are now {rates}. "
                "To resume, load the schedule's state as well as the optimizer's. To combine schedules, use "
                "SequentialLR or LambdaLR. After setting a rate, make a new schedule."
            )
        added = self.optimizer.param_groups[known:]
        bases = list(map(_initial_lr, added))
        self._move_to(self.last_epoch + 1, self.base_lrs + bases)
        for group, base in zip(added, bases):
            group["initial_lr"] = base

    def get_last_lr(self) -> list[float]:
        """Each group's rate for the optimizer's next step."""
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain numbers. The schedule's own arguments are not in it."""
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes to that position, and sets the rates. If it raises, nothing has changed."""
        count = len(self.optimizer.param_groups)
        match state_dict:
            case {"last_epoch": step, "base_lrs": [*bases]} if len(self.base_lrs) <= len(bases) <= count:
                check_count("last_epoch", step)
                for base in bases:
                    check_range("each of base_lrs", base)
                self._move_to(step, list(map(float, bases)))
            case _:
                raise ValueError(
                    f"load_state_dict needs 'last_epoch' and {count} 'base_lrs', as a schedule's state_dict() gives; "
                    f"got {state_dict!r:.120}."
                )

    def _move_to(self, step: int, bases: list[float]) -> None:
        settings = self.settings_at(int(step), bases)
        if len(settings) < len(bases):
            raise ValueError(
                f"{type(self).__name__} has settings for {len(settings)} groups, and there are now {len(bases)}; "
                "add the group before making it."
            )
        rates = [float(each["lr"]) for each in settings]
        for rate in rates:
            check_range(f"{type(self).__name__}'s rate at step {step}", rate)
        for group, each, rate in zip(self.optimizer.param_groups, settings, rates):
            group.update(each, lr=rate)
        self.last_epoch: int = int(step)
        self.base_lrs: list[float] = bases
        self._last_lr: list[float] = rates


def _initial_lr(group: Group) -> float:
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def groups_of(optimizer: Scheduled) -> list[Group]:
    if not isinstance(optimizer, Scheduled):
        raise TypeError(f"a schedule needs an optimizer as its first argument, got a {type(optimizer).__name__}.")
    return optimizer.param_groups


def per_group(name: str, given: _Setting | Sequence[_Setting], optimizer: Scheduled) -> list[_Setting]:
    count = len(groups_of(optimizer))
    found = list(given) if isinstance(given, Sequence) else [given] * count
    if len(found) != count:
        raise ValueError(f"{name} needs one value, or one for each of the {count} groups; got {len(found)}.")
    return found
