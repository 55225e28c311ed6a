"""Pipeline schedules as data: for each rank, the actions that it takes in order.

A forward pass needs the same micro-batch's forward pass on the stage before. A backward pass, or its "input" half,
needs its own forward pass and the backward pass on the stage after. Sends must not block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

Kind = Literal["forward", "backward", "input", "weight", "update"]


class Action(NamedTuple):
    kind: Kind  # "input" and "weight" are the halves of "backward": the gradients of a stage's input and its weights
    stage: int
    micro_batch: int


Schedule = tuple[tuple[Action, ...], ...]


def _alternating(forwards: list[Action], backwards: list[Action], ahead: int) -> Iterator[Action]:
    """`ahead` forward passes, then one of each in turn, and then the backward passes that are left."""
    yield from forwards[:ahead]
    for i, backward in enumerate(backwards):
        yield from forwards[ahead + i : ahead + i + 1]
        yield backward


def _passes(kind: Kind, stage: int, count: int) -> list[Action]:
    return [Action(kind, stage, i) for i in range(count)]


def _gpipe(rank: int, ranks: int, count: int, virtual: int) -> Iterator[Action]:
    """Huang et al., 2019."""
    return _alternating(_passes("forward", rank, count), _passes("backward", rank, count), count)


def _one_f_one_b(rank: int, ranks: int, count: int, virtual: int) -> Iterator[Action]:
    """Narayanan et al., 2021. A rank runs ahead only as far as the stages after it need."""
    return _alternating(_passes("forward", rank, count), _passes("backward", rank, count), ranks - 1 - rank)


def _interleaved(rank: int, ranks: int, count: int, virtual: int) -> Iterator[Action]:
    """Narayanan et al., 2021. Each round of `ranks` micro-batches goes through all of a rank's stages."""

    def passes(kind: Kind, stages: range) -> list[Action]:
        return [Action(kind, s, first + i) for first in range(0, count, ranks) for s in stages for i in range(ranks)]

    stages = range(rank, ranks * virtual, ranks)
    ahead = 2 * (ranks - 1 - rank) + (virtual - 1) * ranks
    return _alternating(passes("forward", stages), passes("backward", stages[::-1]), ahead)


def _pipedream(rank: int, ranks: int, count: int, virtual: int) -> Iterator[Action]:
    """Narayanan et al., 2019. A backward pass must use the weights that its forward pass saw."""
    for action in _one_f_one_b(rank, ranks, count, virtual):
        yield action
        if action.kind == "backward":
            yield action._replace(kind="update")


def _chimera(rank: int, ranks: int, count: int, virtual: int) -> Iterator[Action]:
    """Li and Hoefler, 2021. Even micro-batches go down the ranks, and odd ones up, in each other's idle slots."""
    slots = {}
    for i in range(count):
        stage = ranks - 1 - rank if i % 2 else rank
        start = 2 * ranks * (i // ranks) + i % ranks // 2 * 2
        slots[start + stage] = Action("forward", stage, i)
        slots[start + 2 * ranks - 1 - stage] = Action("backward", stage, i)
    return (slots[slot] for slot in sorted(slots))


def _zero_bubble(rank: int, ranks: int, count: int, virtual: int) -> Iterator[Action]:
    """ZB-H1 (Qi et al., 2024). Nobody waits for weight gradients, so later ranks put theirs off to fill the tail."""
    weights = _passes("weight", rank, count)
    for action in _alternating(_passes("forward", rank, count), _passes("input", rank, count), ranks - 1 - rank):
        yield action
        if action.kind == "input" and action.micro_batch >= rank:
            yield weights[action.micro_batch - rank]
    yield from weights[max(count - rank, 0) :]


_SCHEDULES: dict[str, Callable[[int, int, int, int], Iterator[Action]]] = {
    "gpipe": _gpipe,
    "1f1b": _one_f_one_b,
    "interleaved": _interleaved,
    "pipedream": _pipedream,
    "chimera": _chimera,
    "zb-h1": _zero_bubble,
}
NAMES = tuple(_SCHEDULES)


def check(name: str, ranks: int, virtual: int = 1, micro_batches: int | None = None) -> None:
    """Raises ValueError unless there is such a schedule."""
    if name not in NAMES:
        raise ValueError(f"there is no schedule {name!r}; the schedules are {', '.join(NAMES)}.")
    for what, count in {"ranks": ranks, "virtual stages": virtual, "micro-batches": micro_batches}.items():
        if count is not None and count < 1:
            raise ValueError(f"a pipeline needs 1 or more {what}, got {count}.")
    if name == "interleaved":
        if min(ranks, virtual) < 2:
            raise ValueError(f"interleaving needs pp ≥ 2 and virtual ≥ 2, got pp={ranks} and virtual={virtual}.")
        if micro_batches is not None and micro_batches % ranks:
            raise ValueError(
                f"interleaving needs a multiple of pp micro-batches, and {micro_batches} % {ranks} = "
                f"{micro_batches % ranks}."
            )
    elif virtual > 1:
        raise ValueError(f"virtual={virtual} needs schedule=interleaved, got schedule={name}.")
    if name == "chimera" and ranks % 2:
        raise ValueError(f"chimera pairs each stage with its mirror image, so it needs an even pp, got {ranks}.")


@functools.lru_cache(maxsize=16)
def schedule(name: str, ranks: int, micro_batches: int, virtual: int = 1) -> Schedule:
    """Each rank's actions in one step, over `ranks * virtual` stages."""
    check(name, ranks, virtual, micro_batches)
    return tuple(tuple(_SCHEDULES[name](rank, ranks, micro_batches, virtual)) for rank in range(ranks))


def stage_ranks(name: str, ranks: int, virtual: int = 1) -> tuple[tuple[int, ...], ...]:
    """For each stage, the ranks that hold it. Of those `holders`, micro-batch i runs on `holders[i % len(holders)]`."""
    check(name, ranks, virtual)
    if name == "chimera":
        return tuple((stage, ranks - 1 - stage) for stage in range(ranks))
    return tuple((stage % ranks,) for stage in range(ranks * virtual))
