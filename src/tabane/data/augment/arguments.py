"""Reading the transforms' settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tabane.nn.functional.arguments import check_sizes

Bounds = tuple[float, float]
Numbers = float | Sequence[float]


def numbers(what: str, given: Any, counts: Sequence[int] | None = None) -> tuple[float, ...]:
    """A number or a sequence as a tuple of finite floats, whose length is one of `counts`."""
    array = np.atleast_1d(given)
    fits = array.ndim == 1 and array.size and (counts is None or array.size in counts)
    if not fits or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        amount = "one for each channel" if counts is None else " or ".join(map(str, counts))
        raise ValueError(f"{what} needs finite numbers ({amount}), got {given!r}.")
    return tuple(map(float, array))


def bounds(what: str, given: Any, lowest: float = -math.inf, highest: float = math.inf) -> Bounds:
    low, high = numbers(what, given, [2])
    if not lowest <= low <= high <= highest:
        raise ValueError(f"{what} needs (low, high) with {lowest} <= low <= high <= {highest}, got {given!r}.")
    return low, high


def positive_bounds(what: str, given: Any) -> Bounds:
    low, high = bounds(what, given)
    check_positive(what, low)
    return low, high


def angles(what: str, given: Any) -> Bounds:
    """One number is the largest angle in either direction."""
    found = numbers(what, given, [1, 2])
    return bounds(what, found if len(found) == 2 else (-found[0], found[0]))


def height_and_width(name: str, size: Any) -> tuple[int, int]:
    numbers(f"{name}'s size", size, [1, 2])
    height, width = np.broadcast_to(size, 2).tolist()
    check_sizes(name, height=height, width=width)
    return height, width


def check_positive(what: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{what} must be above 0, got {value}.")


def one_of(what: str, given: Any, known: Sequence[str]) -> str:
    if given not in known:
        raise ValueError(f"{what} is one of {', '.join(map(repr, known))}, got {given!r}.")
    return known[known.index(given)]


def interpolation_of(name: str, given: str) -> str:
    return one_of(f"{name}'s interpolation", given, ("nearest", "bilinear"))


def fill_of(name: str, given: Numbers | None) -> tuple[float, ...]:
    return numbers(f"{name}'s fill", 0 if given is None else given)


class Sampling(NamedTuple):
    """How an image is read between its pixels, and what lies outside it, in the image's own units."""

    interpolation: str
    fill: tuple[float, ...]

    @staticmethod
    def of(name: str, interpolation: str, fill: Numbers | None) -> Sampling:
        return Sampling(interpolation_of(name, interpolation), fill_of(name, fill))
