"""The one-cycle schedule."""

from __future__ import annotations

from collections.abc import Sequence

from tabane.optim.lr_scheduler import curves
from tabane.optim.lr_scheduler.base import LRScheduler, Scheduled, per_group
from tabane.optim.optimizer import Group, check_count, check_range

_CURVES = {"cos": curves.cosine, "linear": curves.linear}


class OneCycleLR(LRScheduler):
    """Rises from `max_lr / div_factor` to `max_lr` over `pct_start` of the run, and falls to far below its start.

    It ends at the start over `final_div_factor`. With `three_phase`, it first falls back to the start as fast as it
    rose. With `cycle_momentum`, the momentum, or the first of the betas, falls while the rate rises, and then returns.
    """

    def __init__(
        self,
        optimizer: Scheduled,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or else both epochs and steps_per_epoch.")
            total_steps = epochs * steps_per_epoch
        check_count("total_steps", total_steps, 1)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, got {pct_start}.")
        if not (div_factor > 0 and final_div_factor > 0):
            raise ValueError(f"div_factor and final_div_factor must be above 0, got {div_factor}, {final_div_factor}.")
        if anneal_strategy not in _CURVES:
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', got {anneal_strategy!r}.")
        self.total_steps, self.anneal_strategy = total_steps, anneal_strategy

        # The curve joins these corners. Each group has a rate and a momentum for each.
        top, middle = pct_start * total_steps - 1, int(bool(three_phase))
        self.corners = [0, top, *[2 * top] * middle, total_steps - 1]
        self.rates = [
            [peak / div_factor, peak, *[peak / div_factor] * middle, peak / div_factor / final_div_factor]
            for peak in per_group("max_lr", max_lr, optimizer)
        ]
        self.momenta: list[list[float]] = []
        if cycle_momentum:
            if not all("momentum" in group or "betas" in group for group in optimizer.param_groups):
                raise ValueError("cycle_momentum needs an optimizer with momentum or betas; pass cycle_momentum=False.")
            lows = per_group("base_momentum", base_momentum, optimizer)
            for low, high in zip(lows, per_group("max_momentum", max_momentum, optimizer)):
                check_range("base_momentum", low, below=1)
                check_range("max_momentum", high, below=1)
                self.momenta.append([high, low, *[high] * middle, high])
        super().__init__(optimizer, last_epoch)

    def settings_at(self, step: int, bases: list[float]) -> list[Group]:
        if step > self.total_steps:
            raise ValueError(f"OneCycleLR has {self.total_steps} total_steps, and this is step {step}.")
        settings: list[Group] = [{"lr": self._along(rates, step)} for rates in self.rates]
        for each, group, momenta in zip(settings, self.optimizer.param_groups, self.momenta):
            momentum = self._along(momenta, step)
            each.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})
        return settings

    def _along(self, values: list[float], step: int) -> float:
        for start, stop, first, last in zip(self.corners, self.corners[1:], values, values[1:]):
            if step <= stop:
                curve = _CURVES[self.anneal_strategy]
                return curve(first, last, (step - start) / (stop - start)) if stop > start else last
        return values[-1]
