"""Winograd's F(4, 3) along each axis (Lavin and Gray, 2016): four outputs of three taps from six products.

Polynomials are evaluated at 0, ±a, ±b and infinity. In float32, these a and b have under half the error of 1 and 2.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tabane import ir
from tabane.compiler.routines import Routine, part_count
from tabane.ir import Node
from tabane.ir.lengths import typical
from tabane.ir.types import Array, Type
from tabane.ir.windows import Windows, framed, steps_of, taps_of

OUTPUTS, POINTS = 4, 6
PANEL = 64  # output channels whose transformed weights lie together
_A, _B = 0.625, 1.5
_SUMMED_ELEMENTS = 1 << 19  # in all the parts of a weight gradient

_Value = TypeVar("_Value")
_MultiplyAdd = Callable[[Any, float, Any], Any]


def _at_both_signs(even: Any, odd: Any, point: float, multiply_add: _MultiplyAdd) -> list[Any]:
    return [multiply_add(odd, sign * point, even) for sign in (1, -1)]


def from_inputs(x: Sequence[_Value], multiply_add: _MultiplyAdd) -> list[_Value]:
    first, last = (
        multiply_add(x[i], (_A * _B) ** 2, multiply_add(x[i + 2], -(_A**2 + _B**2), x[i + 4])) for i in (0, 1)
    )
    found = [first]
    for point, other in ((_A, _B), (_B, _A)):
        odd, even = (multiply_add(x[i], -(other**2), x[i + 2]) for i in (1, 2))
        found += _at_both_signs(even, odd, point, multiply_add)
    return [*found, last]


def to_outputs(m: Sequence[Any], multiply_add: _MultiplyAdd) -> list[Any]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        multiply_add(odd_a, _A, odd_b * _B),
        multiply_add(even_a, _A**2, even_b * _B**2),
        multiply_add(odd_a, _A**3, multiply_add(odd_b, _B**3, m[5])),
    ]


def from_outputs(y: Sequence[_Value], multiply_add: _MultiplyAdd) -> list[_Value]:
    """The transpose of `to_outputs`."""
    found = [y[0]]
    for point in (_A, _B):
        even, odd = (multiply_add(y[i + 2], point**2, y[i]) for i in (0, 1))
        found += _at_both_signs(even, odd, point, multiply_add)
    return [*found, y[3]]


def _from_taps(rank: int) -> Array:
    """(points, taps)."""
    points = np.array([0, _A, -_A, _B, -_B])
    gaps = (points[:, None] - points + np.eye(len(points))).prod(1)
    line = np.vstack([points[:, None] ** np.arange(3) / gaps[:, None], [0, 0, 1]])
    return functools.reduce(np.kron, [line] * rank)


def tiles_of(windows: Windows) -> int:
    return math.prod(-(-window.steps // OUTPUTS) for window in windows)


def _whole_vectors(count: int) -> int:
    return count + -count % 16


# Of x and the weights at the points, (..., panels, points, inputs * panel).
convolution = Routine(
    "winograd",
    lambda x, w, windows, outputs: Type((*x.shape[: -len(windows) - 1], *steps_of(windows), outputs), x.dtype),
)
# From x and y, to the cotangent at the points in parts: (..., parts, points, inputs * outputs in whole vectors).
weights = Routine(
    "winograd_weights",
    lambda x, y, windows, parts: Type(
        (*x.shape[: -len(windows) - 2], parts, POINTS ** len(windows), x.shape[-1] * _whole_vectors(y.shape[-1])),
        x.dtype,
    ),
)


def forward(x: Node, w: Node, windows: Windows) -> Node:
    lead, (inputs, outputs), taps = x.shape[: -len(windows) - 2], w.shape[-2:], math.prod(taps_of(windows))
    panel = min(_whole_vectors(outputs), PANEL)
    panels = -(-outputs // panel)
    w = framed(w, w.ndim - 1, 0, panels * panel).reshape(*lead, taps, inputs, panels, panel)
    w = ir.moveaxis(w, len(lead) + 2, len(lead)).reshape(*lead, panels, taps, inputs * panel)
    return convolution(x, ir.tabulated(_from_taps(len(windows)), x.dtype) @ w, windows=windows, outputs=outputs)


def to_weights(x: Node, y: Node, windows: Windows) -> Node:
    (*lead, examples), inputs, outputs = x.shape[: -len(windows) - 1], x.shape[-1], y.shape[-1]
    points, width = POINTS ** len(windows), _whole_vectors(outputs)
    parts = part_count(typical(examples) * tiles_of(windows) // 96, _SUMMED_ELEMENTS // (points * inputs * width))
    sums = weights(x, y, windows=windows, parts=parts)
    total = ir.reduce_sum(sums, axes=(len(lead),)).reshape(*lead, points, inputs * width)
    found = ir.tabulated(_from_taps(len(windows)).T, x.dtype) @ total
    return framed(found.reshape(*lead, *taps_of(windows), inputs, width), len(lead) + len(windows) + 1, 0, outputs)
