"""The policy that prunes and retrains, round after round, as far as a budget of accuracy allows."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Never, Self

from tabane import distributed
from tabane.adaptive.policy import Policy
from tabane.adaptive.pruning.channels import Channels
from tabane.adaptive.pruning.files import pruned_state, restored
from tabane.adaptive.pruning.groups import ChannelGroup
from tabane.adaptive.pruning.rates import chosen_widths
from tabane.adaptive.pruning.resizing import Model, copied
from tabane.compiler.convolution import LANES
from tabane.data.arguments import at_least

_FIRST_STRIDE = 2.0  # the speed-up that a round tries for, if there is no goal


class Pruning(Policy):
    """Finds a faster model whose score is within `budget` of the original's. Each of its steps is one round.

    A round cuts channels out of the best model so far, and retrains it. If the score then falls short, the round is
    undone, and the next one cuts less. On many ranks, the score is the mean of theirs.

    Args:
        example: a typical input, or a tuple of the model's arguments. Time is estimated for its shape.
        score: gives a model's quality on validation data, in eval mode. Higher is better.
        retrain: trains a model in place for a while, with a new optimizer. Both get a copy, which they may shard.
        budget: how much of the score may be lost.
        speedup: ends the search when the estimate reaches it.
        rounds: the most times to retrain.
        multiple: of which a pruned width is one. The default fills the CPU's vectors.
        keep: patterns, as for fnmatch, of the names of weights that must keep their shapes.
    """

    name = "pruning"

    def __init__(
        self,
        example: Any,
        *,
        score: Callable[[Any], float],
        retrain: Callable[[Any], object],
        budget: float = 0.01,
        speedup: float | None = None,
        rounds: int = 4,
        multiple: int = LANES,
        keep: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not 0 <= budget < math.inf:
            raise ValueError(f"budget is how much of the score may be lost, such as 0.01; got {budget}.")
        if speedup is not None and not 1 < speedup < math.inf:
            raise ValueError(f"speedup must be above 1, such as 2 for half the time; got {speedup}.")
        self._example, self._score, self._retrain = example, score, retrain
        self.budget, self.speedup, self.keep = budget, speedup, [keep] if isinstance(keep, str) else list(keep)
        self.rounds, self.multiple = at_least(1, "rounds", rounds), at_least(1, "multiple", multiple)
        self.original_score: float | None = None
        self.estimated_speedup = 1.0  # of the best model so far
        self._best: dict[str, Any] | None = None
        self._stride, self._refused = speedup or _FIRST_STRIDE, math.inf

    @classmethod
    def with_trainer(
        cls, example: Any, make_trainer: Callable[[Any], Any], *, epochs: int, metric: str = "loss", **options: Any
    ) -> Self:
        """`make_trainer(model)` gives a new Trainer with validation data. A metric named "…loss" is minimized."""

        def score(model: Any) -> float:
            if metric not in (metrics := make_trainer(model).evaluate()):
                raise ValueError(f"the Trainer's validation has no metric {metric!r}, only {', '.join(metrics)}.")
            return float(metrics[metric]) * (-1 if metric.endswith("loss") else 1)

        at_least(1, "epochs", epochs)
        return cls(
            example, score=score, retrain=lambda x: make_trainer(x).fit(epochs=epochs, progress=False), **options
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {"budget": self.budget, "speedup": self.speedup, "multiple": self.multiple, "keep": self.keep}

    def run(self, model: Model) -> Model:
        """The fastest model that met the budget, or a copy of `model` if none did. `model` does not change."""
        for _ in self.search(model):
            pass
        return self._best_of(model)

    def search(self, model: Model) -> Iterator[Model]:
        """As `run`, giving the best model after each round. That is the time to save `state_dict()`."""
        channels = None
        while self.steps_done < self.rounds and self.estimated_speedup < (self.speedup or math.inf):
            channels = channels or self._channels_of(self._best_of(model))
            if self.original_score is None:
                if not math.isfinite(score := self._scored(model)):
                    raise ValueError(f"the score of the original model is {score}; it must be a finite number.")
                self.original_score = score
            widths, gain = self._proposal(channels)
            if not widths or gain >= self._refused:
                reason = "the least cut is beyond the budget" if widths else "no cut that is left would save time"
                self._decide("the model", "stop", reason)
                return
            if self._round(channels, widths, gain, self.original_score):
                channels = None
            self.steps_done += 1
            yield self._best_of(model)

    def _best_of(self, model: Model) -> Model:
        return restored(model, self._best, "the policy's state") if self._best else copied(model)

    def _channels_of(self, model: Model) -> Channels[Model]:
        channels = Channels(model, self._example)
        names = [name for name, _ in model.named_parameters()]
        if unknown := [pattern for pattern in self.keep if not fnmatch.filter(names, pattern)]:
            raise ValueError(f"keep={unknown[0]!r} matches no weight; see named_parameters(), and end a layer in '.*'.")
        for name, reason in channels.left_whole.items() if not self.steps_done else ():
            self._decide(name, "leave whole", reason)
        return channels

    def _scored(self, model: Model) -> float:
        scores = distributed.init().gather_objects(float(self._score(copied(model).eval())), name="pruning's score")
        return float(sum(scores) / len(scores))

    def _proposal(self, channels: Channels[Model]) -> tuple[dict[ChannelGroup, int], float]:
        """New widths, and the speed-up that they are estimated to add. Rank 0's hold for all."""
        groups = [
            group
            for group in channels.groups.values()
            if not any(fnmatch.fnmatch(name, pattern) for name, _ in group.members for pattern in self.keep)
        ]
        stride, now = min(self._stride, (self.speedup or math.inf) / self.estimated_speedup), channels.cost({})
        own = {group.name: n for group, n in chosen_widths(groups, channels.cost, now / stride, self.multiple).items()}
        widths = {channels.groups[name]: width for name, width in _first_rank(own).items()}
        return widths, _first_rank(now / channels.cost(widths) if widths else 1.0)

    def _round(self, channels: Channels[Model], widths: Mapping[ChannelGroup, int], gain: float, full: float) -> bool:
        removed = _first_rank({group.name: group.weakest(group.size - n).tolist() for group, n in widths.items()})
        for group, width in widths.items():
            share = group.norms[removed[group.name]].sum() / (group.norms.sum() or 1)
            reason = f"the other {group.size - width} hold {share:.0%} of the L1 norm"
            self._decide(group.name, f"try {width} of {group.size} channels", reason)
        self._retrain(trial := channels.remove(removed).train())
        score, floor = self._scored(trial), full - self.budget
        is_good, speedup = score >= floor, self.estimated_speedup * gain
        reason = f"its score is {score:.4g}, the original's {full:.4g}, and the least allowed {floor:.4g}"
        self._decide("the model", f"{'accept' if is_good else 'undo'} an estimated {speedup:.2f}× speed-up", reason)
        if is_good:
            self._best, self.estimated_speedup, self._refused = pruned_state(trial), speedup, math.inf
        else:
            self._stride, self._refused = math.sqrt(min(gain, self._stride)), gain
        return is_good

    def _during_step(self) -> Never:
        raise TypeError("Pruning makes a new model, so it cannot act within a step; call policy.run(model).")

    def state_dict(self) -> dict[str, Any]:
        """It holds the best model's weights."""
        progress = [self.original_score, self.estimated_speedup, self._stride, self._refused]
        return super().state_dict() | {"settings": self.settings, "progress": progress, "best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("policy") == self.name and state.get("settings") != self.settings:
            raise ValueError(f"this search began with {state.get('settings')}, and cannot go on with {self.settings}.")
        super().load_state_dict(state)
        self.original_score, self.estimated_speedup, self._stride, self._refused = state["progress"]
        self._best = state["best"]


def _first_rank(x: Any) -> Any:
    return distributed.init().gather_objects(x, name="pruning's choice")[0]
