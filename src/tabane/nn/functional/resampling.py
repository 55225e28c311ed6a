"""Which input elements make each output element of a resized axis, and with what weights. All of it is NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tabane.ir.types import Array


class Taps(NamedTuple):
    """Both are (outputs, taps). The places are inside the axis, and each row of weights sums to 1."""

    places: Array
    weights: Array


class Filter(NamedTuple):
    """A weight as a function of distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Array], Array]


def cubic(slope: float) -> Filter:
    """Keys's (1981) cubic, whose derivative at distance 1 is `slope`."""

    def weight(d: Array) -> Array:
        near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (d - 1) * (d - 2) ** 2
        return np.where(d <= 1, near, np.where(d < 2, far, 0))

    return Filter(2, weight)


TENT = Filter(1, lambda d: np.maximum(1 - d, 0))


def _spans(starts: Array, stops: Array, weigh: Callable[[Array], Array]) -> Taps:
    """Taps from each start to its stop. A shorter span is filled up with its last place, at weight 0."""
    places = starts[:, None] + np.arange((stops - starts).max())
    weights = np.where(places < stops[:, None], weigh(places), 0)
    return Taps(np.minimum(places, stops[:, None] - 1), weights / weights.sum(1, keepdims=True))


def bins(size: int, count: int) -> Taps:
    """`count` equal shares of the axis, each widened to whole elements, which weigh alike."""
    edges = np.arange(count + 1) * size
    return _spans(edges[:-1] // count, -(-edges[1:] // count), np.ones_like)


def nearest(size: int, count: int, step: float, offset: float) -> Array:
    """The element that holds each point (i + offset) · step. In float32, so that PyTorch's choices are met."""
    points = (np.arange(count, dtype=np.float32) + np.float32(offset)) * np.float32(step)
    return np.minimum(points.astype(np.int64), size - 1)


def interpolated(size: int, centres: Array, filter: Filter) -> Taps:
    """The filter around each centre, with the edge elements standing in for those beyond them."""
    places = np.floor(centres).astype(np.int64)[:, None] + np.arange(1 - filter.radius, 1 + filter.radius)
    return Taps(places.clip(0, size - 1), filter.weight(abs(places - centres[:, None])))


def antialiased(size: int, centres: Array, step: float, filter: Filter) -> Taps:
    """The filter stretched over the `step` between centres, so that shrinking skips nothing, and cut at the edges."""
    stretch = max(step, 1.0)
    starts, stops = (np.floor(centres + 1 + side * filter.radius * stretch).astype(np.int64) for side in (-1, 1))
    return _spans(
        starts.clip(0, size - 1), stops.clip(1, size), lambda at: filter.weight(abs(at - centres[:, None]) / stretch)
    )
