"""The price of a pipeline schedule: when each action runs, and how many activations each rank holds."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabane.parallel.schedules import Action, Kind, Schedule


class StageTime(NamedTuple):
    """What one micro-batch takes on one stage, with its messages."""

    forward: float = 1
    input: float = 1
    weight: float = 1
    update: float = 0

    @property
    def backward(self) -> float:
        return self.input + self.weight

    @property
    def total(self) -> float:
        return self.forward + self.backward + self.update


class Span(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    ranks: Sequence[Sequence[Span]]

    @property
    def duration(self) -> float:
        return max(spans[-1].end for spans in self.ranks)

    @property
    def bubble(self) -> float:
        """The idle time of the busiest rank."""
        return self.duration - max(sum(span.end - span.start for span in spans) for spans in self.ranks)

    def activations(self, rank: int) -> int:
        """The most forward passes whose activations the rank holds at once."""
        held = most = 0
        for span in self.ranks[rank]:
            held += _HOLDS.get(span.action.kind, 0)
            most = max(most, held)
        return most


_HOLDS: dict[Kind, int] = {"forward": 1, "backward": -1, "weight": -1}


def simulate(schedule: Schedule, stages: Sequence[StageTime]) -> Timeline:
    """Each rank takes its actions in order, each as soon as what it needs is there. A deadlock raises ValueError."""
    spans: list[list[Span]] = [[] for _ in schedule]
    ended: dict[tuple[str, int, int], float] = {}
    waiting: dict[tuple[str, int, int], list[int]] = {}
    ready = deque(range(len(schedule)))
    while ready:
        rank = ready.popleft()
        actions, done = schedule[rank], spans[rank]
        while len(done) < len(actions):
            kind, stage, micro_batch = action = actions[len(done)]
            needs = _needs(action, len(stages))
            if missing := [need for need in needs if need not in ended]:
                waiting.setdefault(missing[0], []).append(rank)
                break
            start = max([done[-1].end if done else 0, *(ended[need] for need in needs)])
            done.append(Span(action, start, start + getattr(stages[stage], kind)))
            for part in ("input", "weight") if kind == "backward" else (kind,):
                ended[part, stage, micro_batch] = done[-1].end
                ready += waiting.pop((part, stage, micro_batch), ())
    if stuck := [f"rank {r} at {schedule[r][len(spans[r])]}" for ranks in waiting.values() for r in ranks]:
        raise ValueError(f"the schedule deadlocks, with {' and '.join(sorted(stuck))}.")
    return Timeline(spans)


def _needs(action: Action, stages: int) -> list[tuple[str, int, int]]:
    kind, stage, i = action
    if kind == "forward":
        return [("forward", stage - 1, i)] if stage else []
    if kind in ("backward", "input"):
        return [("forward", stage, i), ("input", stage + 1, i)] if stage + 1 < stages else [("forward", stage, i)]
    return [("input" if kind == "weight" else "weight", stage, i)]
