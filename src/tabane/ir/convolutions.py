"""Convolution (without flipping the kernel) and its two transposes. The gradients of each are the other two.

With equal leading axes, which stand for groups, the three arrays are:

    x  (..., examples, *sizes, inputs)
    w  (..., *taps, inputs, outputs)
    y  (..., examples, *steps, outputs)

`algorithm` is one of ALGORITHMS, and affects only rounding and how far a NaN spreads within an example.
`precision` is as for `matmul`, except that an algorithm which would magnify its error keeps float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabane.ir.movement import all_batched, merged_into, split_from
from tabane.ir.node import Node, Primitive
from tabane.ir.rounding import for_gradient, rounded
from tabane.ir.types import Array, DType, Type
from tabane.ir.windows import Windows, each_tap, overlap, sizes_of, steps_of, taps_of

ALGORITHMS = ("auto", "direct", "winograd", "fft")
WINOGRAD_TAPS = 3


def suits_winograd(windows: Windows) -> bool:
    return all((window.taps, window.stride, window.dilation) == (WINOGRAD_TAPS, 1, 1) for window in windows)


def _rows(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape[: -rank - 2], math.prod(x.shape[-rank - 2 : -1]), x.shape[-1])


def _matrix_at(tap: tuple[int, ...]) -> Any:
    return ..., *tap, slice(None), slice(None)


def _tap_by_tap(out: Array, source: Array, w: Array, windows: Windows, backward: bool) -> Array:
    for tap in each_tap(windows):
        to, of = overlap(windows, tap)[:: -1 if backward else 1]
        product = _rows(source[of], len(windows)) @ w[_matrix_at(tap)]
        out[to] += product.reshape(out[to].shape)
    return out


def _forward(out: Array, x: Array, w: Array, windows: Windows) -> Array:
    return _tap_by_tap(out, x, w, windows, False)


def _to_input(out: Array, y: Array, w: Array, windows: Windows) -> Array:
    return _tap_by_tap(out, y, w.mT, windows, True)


def _to_weights(out: Array, x: Array, y: Array, windows: Windows) -> Array:
    for tap in each_tap(windows):
        steps, places = overlap(windows, tap)
        out[_matrix_at(tap)] = _rows(x[places], len(windows)).mT @ _rows(y[steps], len(windows))
    return out


def summed_axes(primitive: Primitive, rank: int, operand: int) -> tuple[int, ...]:
    """Counted from the end, the axes of an operand that sums run along. With a rank of 0, it also fits `matmul`."""
    if primitive is convolution_weights:
        return tuple(range(-rank - 2, -1))
    if operand == 0:
        return tuple(range(-rank - 1, 0))
    return (*range(-rank - 2, -2), -1 if primitive is convolution_transpose else -2)


def _member(
    name: str, shape: Callable[..., tuple[int, ...]], rule: Callable[..., Array], gradient: Any, takes_weights: bool
) -> Primitive:
    def infer(a: Any, b: Any, windows: Windows, **params: Any) -> Type:
        return Type(shape(a.shape, b.shape, windows), a.dtype)

    def reference(a: Array, b: Array, windows: Windows, algorithm: str, precision: DType | None = None) -> Array:
        a, b = (rounded(x, precision, summed_axes(primitive, len(windows), i)) for i, x in enumerate((a, b)))
        return rule(np.zeros(*infer(a, b, windows)), a, b, windows)

    def batch(size: int, batched: Sequence[bool], a: Node, b: Node, **params: Any) -> Node:
        if batched[1] or not takes_weights:
            return primitive(*all_batched(size, batched, (a, b)), **params)
        axis = a.ndim - len(params["windows"]) - 3
        return split_from(primitive(merged_into(a, axis), b, **params), axis, size, a.shape[axis + 1])

    primitive = Primitive(name, infer, reference, gradient, batch, heavy=True)
    return primitive


convolution: Primitive = _member(
    "convolution",
    lambda x, w, windows: (*x[: -len(windows) - 1], *steps_of(windows), w[-1]),
    _forward,
    lambda g, y, x, w, **params: [
        convolution_transpose(g, w, **for_gradient(params, 0)),
        convolution_weights(x, g, **for_gradient(params, 1)),
    ],
    takes_weights=True,
)
convolution_transpose: Primitive = _member(
    "convolution_transpose",
    lambda y, w, windows: (*y[: -len(windows) - 1], *sizes_of(windows), w[-2]),
    _to_input,
    lambda g, x, y, w, **params: [
        convolution(g, w, **for_gradient(params, 0)),
        convolution_weights(g, y, **for_gradient(params, 1)),
    ],
    takes_weights=True,
)
convolution_weights: Primitive = _member(
    "convolution_weights",
    lambda x, y, windows: (*x[: -len(windows) - 2], *taps_of(windows), x[-1], y[-1]),
    _to_weights,
    lambda g, w, x, y, **params: [convolution_transpose(y, g, **params), convolution(x, g, **params)],
    takes_weights=False,
)
CONVOLUTIONS = (convolution, convolution_transpose, convolution_weights)
