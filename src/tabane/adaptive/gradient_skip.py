"""Gradient Skip: the layers nearest the input stop learning first, and from then on need no backward pass."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tabane import nn, optim, parallel
from tabane.adaptive.depth_order import DepthOrder, stages_of
from tabane.adaptive.policy import Policy, from_all_ranks
from tabane.data.arguments import at_least
from tabane.ir.errors import GradientError
from tabane.ir.types import Array
from tabane.models.language import evaluating
from tabane.optim.optimizer import Pace
from tabane.tensors.interception import intercepting
from tabane.tensors.variables import Variable

_WINDOWS = 40  # in a run
_SHORTEST_WINDOW = 20  # steps. Over fewer, momentum alone would look like drift.
_SKETCH = 1024  # elements of each weight that are watched


class GradientSkip(Policy):
    """Cuts the model into stages from the input on, and retires each in turn once it has converged.

    A stage has converged when it only wanders: its weights' movement in the last quarter of the steps so far no
    longer goes the way of that in the second. Its learning rate then fades to zero, which averages the wandering out.
    Then it is frozen, with no backward pass, residuals, optimizer state or messages. The last stage always learns.

    Args:
        steps: how many the run will have.
        stages: of about equal work. Each change makes the step compile anew, so there should be few.
        drift: a stage has converged when the cosine between those two movements is below this.
        fade: the share of the run that a stage's fade takes.
        span: the shares of the run before which the first stage, and the last but one, are never frozen. Those between
            them are spread evenly.

    Attributes:
        stages: after the first step, the names of each one's Parameters.
        frozen: how many of them are frozen.
    """

    name = "gradient skip"

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | optim.SAM,
        steps: int,
        *,
        stages: int = 6,
        drift: float = 0.1,
        fade: float = 0.12,
        span: tuple[float, float] = (0.35, 0.85),
    ) -> None:
        super().__init__()
        if not (0 <= fade <= 1 and 0 <= span[0] <= span[1] <= 1):
            raise ValueError(f"fade and span are shares of the run, from 0 to 1 and in order; got {fade} and {span}.")
        if not -1 <= drift <= 1:
            raise ValueError(f"drift is a cosine, from -1 to 1; got {drift}.")
        self.model, self.steps, self._most_stages = model, at_least(1, "steps", steps), at_least(2, "stages", stages)
        self.drift, self.fade, self.span = drift, fade, span
        self.stages: list[list[str]] = []
        self.frozen = 0
        self._optimizer = optimizer.optimizer if isinstance(optimizer, optim.SAM) else optimizer
        self._parameters: dict[str, Variable] = dict(model.named_parameters())
        self._trained = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        self._window, self._fade_steps = max(steps // _WINDOWS, _SHORTEST_WINDOW), max(round(fade * steps), 1)
        self._order = DepthOrder({})
        self._paces: list[Pace] = []
        self._fade_starts: list[int] = []  # of the first stages
        self._sketches: list[list[Array]] = []  # at the end of each window, of each stage after those
        self._settled: list[nn.Module] = []

    @property
    def settings(self) -> dict[str, Any]:
        limits = {"drift": self.drift, "fade": self.fade, "span": list(self.span)}
        return {"steps": self.steps, "stages": self._most_stages, **limits}

    @contextlib.contextmanager
    def _during_step(self) -> Iterator[None]:
        if not self.stages:
            self._order = DepthOrder({p: name for name, p in self._parameters.items() if p in self._trained})
            with intercepting(self._order):
                yield
            return
        for pace, start in zip(self._paces, self._fade_starts):
            pace.factor = math.cos(math.pi / 2 * min((self.steps_done - start) / self._fade_steps, 1)) ** 2
        try:
            with evaluating(self._settled):
                yield
        except GradientError as error:
            if self.frozen:
                error.add_note("Gradient Skip has frozen the first layers; call backward() once, on the losses' sum.")
            raise
        finally:
            for pace in self._paces:
                pace.factor = 1.0

    def _find_stages(self) -> None:
        works = from_all_ranks(self.model, self._order.work, "the layers' order")
        if any(works):
            self._set_stages(stages_of(works, self._most_stages))
            if len(self.stages) == 1:
                self._decide("the model", "nothing to skip", "it has at most one product with a weight outside a loop")

    def _set_stages(self, stages: list[list[str]]) -> None:
        self.stages, self._paces = stages, [Pace() for _ in stages]
        for names, pace in zip(stages, self._paces):
            self._optimizer.paces |= {self._parameters[name]: pace for name in names}

    def _after_step(self) -> None:
        if not self.stages:
            self._find_stages()
        if (
            self.frozen < len(self._fade_starts)
            and self.steps_done - self._fade_starts[self.frozen] >= self._fade_steps
        ):
            self._decide(self._title(self.frozen), "frozen", "its updates have faded to nothing")
            self._freeze_next()
        watched = range(len(self._fade_starts), len(self.stages) - 1)
        if watched and not self.steps_done % self._window and self.steps_done < self.steps - self._fade_steps:
            self._sketches.append(list(map(self._sketch, watched)))
            if len(self._sketches) >= 4 and self._is_due(watched[0]):
                self._judge(watched[0])

    def _is_due(self, stage: int) -> bool:
        first, last = self.span
        share = first + (last - first) * stage / max(len(self.stages) - 2, 1)
        return self.steps_done + self._fade_steps >= share * self.steps

    def _judge(self, stage: int) -> None:
        # Over short spans noise hides a slow drift, and neighbouring spans share their noise.
        quarter = len(self._sketches) // 4
        ends = [self._sketches[-1 - i * quarter][0] for i in range(4)]
        later, _, earlier = np.diff(np.array(ends, np.float64), axis=0)
        own = [float(earlier @ later), float(earlier @ earlier), float(later @ later)]
        together, *squares = np.sum(from_all_ranks(self.model, own, "a stage's movement"), axis=0)
        cosine = together / math.sqrt(math.prod(squares)) if all(squares) else 0.0
        if cosine < self.drift:
            reason = f"the cosine between its movements in two spans of {quarter * self._window} steps is {cosine:.2f}"
            self._decide(self._title(stage), f"fading out over {self._fade_steps} steps", reason)
            self._fade_starts.append(self.steps_done)
            self._sketches = [each[1:] for each in self._sketches]

    def _sketch(self, stage: int) -> Array:
        """Evenly spaced elements of this rank's part of each weight."""
        held = (self._parameters[name].held for name in self.stages[stage])
        parts = [np.asarray(x.detach()).ravel()[:: x.size // _SKETCH | 1] for x in held if x is not None]
        return np.concatenate([np.zeros(0), *parts], dtype=np.float32)

    def _freeze_next(self) -> None:
        sharing = parallel.sharing_of(self.model)
        for p in map(self._parameters.__getitem__, self.stages[self.frozen]):
            for each in (p, sharing.homes[p].stored) if sharing else (p,):
                each.retire_()
            p.grad = None
            self._optimizer.forget(p)
        self.frozen += 1
        # A frozen batch norm takes its running statistics, as it will in use, which saves a pass over its input.
        frozen = {self._parameters[name] for name in itertools.chain(*self.stages[: self.frozen])}
        norms = (x for x in self.model.modules() if getattr(x, "running_mean", None) is not None)
        self._settled = [x for x in norms if (own := set(x.parameters())) and own <= frozen]

    def _title(self, stage: int) -> str:
        names = self.stages[stage]
        return f"stage {stage + 1} of {len(self.stages)} ({' to '.join(dict.fromkeys([names[0], names[-1]]))})"

    def _shared(self, sketches: list[list[Array]]) -> list[list[Array]]:
        """None of a split model's, which fit only one rank of one layout. Its stage is then watched anew."""
        sharing = parallel.sharing_of(self.model)
        return [] if sharing and sharing.is_split else sketches

    def state_dict(self) -> dict[str, Any]:
        own = {"stages": self.stages, "frozen": self.frozen, "fade_starts": self._fade_starts}
        return super().state_dict() | own | {"sketches": self._shared(self._sketches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.frozen > state.get("frozen", 0):
            raise ValueError("this policy has frozen more stages than the state has; load it into a new one.")
        super().load_state_dict(state)
        self._set_stages([list(names) for names in state["stages"]])
        self._fade_starts = list(state["fade_starts"])
        self._sketches = self._shared([list(map(np.array, each)) for each in state["sketches"]])
        while self.frozen < state["frozen"]:
            self._freeze_next()
