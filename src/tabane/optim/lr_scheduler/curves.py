"""The shapes that schedules are made of."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable

from tabane.optim.optimizer import check_count


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def cosine(start: float, end: float, progress: float) -> float:
    return linear(end, start, (1 + math.cos(math.pi * progress)) / 2)


def staircase(milestones: list[int], gamma: float, step: int) -> float:
    return gamma ** bisect.bisect_right(milestones, step)


def checked_milestones(milestones: Iterable[int]) -> list[int]:
    given = list(milestones)
    for milestone in given:
        check_count("each of milestones", milestone)
    return given
