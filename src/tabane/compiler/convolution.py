"""Choosing a convolution's algorithm, from its shapes alone, and writing it in terms of what has kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tabane import ir
from tabane.compiler import fourier, routines, winograd
from tabane.ir import Node
from tabane.ir.lengths import is_fixed, typical
from tabane.ir.types import DType
from tabane.ir.windows import Window, Windows, steps_of, taps_of

LANES = 16  # float32 numbers in a vector
_NARROW_GROUP = 16  # inputs times outputs, up to which groups are better spread over the lanes
_MANY_GROUPS = 4
_USUAL_BATCH = 16  # every batch is priced as this one, so that a new size needs no new kernel


def _vectors(count: int) -> int:
    return -(-count // LANES)


def _is_channelwise(groups: int, inputs: int, outputs: int) -> bool:
    return groups >= _MANY_GROUPS and inputs * outputs <= _NARROW_GROUP


def costs(
    groups: int, examples: int, inputs: int, outputs: int, windows: Windows, precision: DType | None = None
) -> dict[str, float]:
    """For each algorithm that applies, roughly its time in multiply-adds of vectors."""
    taps, pixels, weights = (
        math.prod(taps_of(windows)),
        examples * math.prod(steps_of(windows)),
        inputs * outputs / LANES,
    )
    products, moves = inputs * _vectors(outputs), _vectors(inputs) + _vectors(outputs)
    if _is_channelwise(groups, inputs, outputs):
        found = {"direct": pixels * (3 * taps + 10) * weights}
    else:
        found = {
            "direct": pixels * taps * (products * (1 if precision is None else 0.55) + inputs / 3) + 12 * taps * weights
        }
    if ir.suits_winograd(windows):
        points = winograd.POINTS ** len(windows)
        found["winograd"] = points * (examples * winograd.tiles_of(windows) * (products + 6 * moves) + 40 * weights)
    tilings = list(map(fourier.Tiling.of, windows))
    rows, length = examples * math.prod(each.tiles for each in tilings), math.prod(each.length for each in tilings)
    transform = sum(2 * radix + 30 for each in tilings for radix in each.radices) + 60
    mixing = 2 * rows * products + 200 + 20 * weights if inputs > 1 else 0
    found["fft"] = length * (transform * (rows * (inputs + outputs) / LANES + weights) + mixing) + 100_000 / groups
    return found


def _chosen(x: Node, outputs: int, windows: Windows, algorithm: str, precision: DType | None = None) -> str:
    *lead, examples = x.shape[: -len(windows) - 1]
    if not is_fixed(math.prod(lead)):
        return "direct"
    estimates = costs(math.prod(lead), 1 if examples == 1 else _USUAL_BATCH, x.shape[-1], outputs, windows, precision)
    return algorithm if algorithm in estimates else min(estimates, key=estimates.__getitem__)


def _as_channels(x: Node, rank: int, shape: tuple[int, int], own: tuple[int, int]) -> Node:
    """From (*groups, *rank axes, ...) to (*rank axes, groups * inputs * outputs), repeating what `x` lacks."""
    lead = x.ndim - rank - (2 if own is shape else 1)
    axes = x.shape[lead : lead + rank]
    x = ir.moveaxis(x.reshape(math.prod(x.shape[:lead]), *axes, *own), 0, rank)
    return ir.broadcast(x, shape=(*x.shape[:-2], *shape)).reshape(*axes, x.shape[rank] * math.prod(shape))


def _depthwise(x: Node, w: Node, windows: Windows) -> Node:
    rank, pair = len(windows), (w.shape[-2], w.shape[-1])
    lead = x.shape[: -rank - 2]
    y = routines.depthwise(
        _as_channels(x, rank + 1, pair, (pair[0], 1)), _as_channels(w, rank, pair, pair), windows=windows
    )
    axes = y.shape[:-1]
    y = ir.reduce_sum(y.reshape(*axes, math.prod(lead), *pair), axes=(rank + 2,) if pair[0] > 1 else ())
    return ir.moveaxis(y, rank + 1, 0).reshape(*lead, *axes, pair[1])


def _depthwise_weights(x: Node, y: Node, windows: Windows) -> Node:
    rank, pair = len(windows), (x.shape[-1], y.shape[-1])
    lead, taps = x.shape[: -rank - 2], taps_of(windows)
    x, y = _as_channels(x, rank + 1, pair, (pair[0], 1)), _as_channels(y, rank + 1, pair, (1, pair[1]))
    parts = routines.depthwise_weights(
        x, y, windows=windows, parts=routines.part_count(typical(math.prod(y.shape[:-2])))
    )
    total = ir.reduce_sum(parts, axes=(0,)).reshape(*taps, math.prod(lead), *pair)
    return ir.moveaxis(total, rank, 0).reshape(*lead, *taps, *pair)


def _is_pointwise(windows: Windows) -> bool:
    return all(window == Window(window.size, 1, window.size) for window in windows)


def _with_algorithm(
    primitive: ir.Primitive, a: Node, b: Node, windows: Windows, algorithm: str, **arithmetic: Any
) -> Node:
    is_forward, lead = primitive is ir.convolution, a.shape[: -len(windows) - 2]
    special: dict[str, tuple[Callable[[Node, Node, Windows], Node], ...]] = {
        "winograd": (winograd.to_weights, winograd.forward),
        "fft": (fourier.to_weights, fourier.forward),
    }
    if _is_channelwise(typical(math.prod(lead)), a.shape[-1], b.shape[-1]):
        special["direct"] = _depthwise_weights, _depthwise
    chosen = _chosen(a, b.shape[-1], windows, algorithm, arithmetic.get("precision"))
    if chosen in special and "in_words" not in arithmetic:
        return special[chosen][is_forward](a, b, windows)
    direct = primitive(a, b, windows=windows, algorithm="direct", **arithmetic)
    if not (is_forward and _is_pointwise(windows)):
        return direct
    pixels = a.reshape(*lead, math.prod(a.shape[len(lead) : -1]), a.shape[-1])
    return ir.matmul(pixels, b.reshape(*lead, *b.shape[-2:]), **arithmetic).reshape(*direct.shape)


def suits_words(node: Node) -> bool:
    """Whether a convolution can run in int8, which takes the direct algorithm as a matrix product."""
    weights = node if node.primitive is ir.convolution_weights else node.operands[1]
    groups = typical(math.prod(node.shape[: -len(node.params["windows"]) - 2]))
    return node.params["algorithm"] in ("auto", "direct") and not _is_channelwise(groups, *weights.shape[-2:])


def forward(x: Node, w: Node, **params: Any) -> Node:
    return _with_algorithm(ir.convolution, x, w, **params)


def to_weights(x: Node, y: Node, **params: Any) -> Node:
    return _with_algorithm(ir.convolution_weights, x, y, **params)


def _phases(window: Window) -> list[tuple[range, Window | None]]:
    """The inputs at each place modulo the stride are reached by some of the taps, as a convolution of stride 1."""
    count, found = -(-window.size // window.stride), []
    period = window.stride // math.gcd(window.stride, window.dilation)
    for phase in range(min(window.stride, window.size)):
        reaching = [t for t in range(window.taps) if (phase + window.before - t * window.dilation) % window.stride == 0]
        taps = range(reaching[-1], reaching[0] - 1, -period) if reaching else range(0)
        before = (taps.start * window.dilation - phase - window.before) // window.stride
        dilation = period * window.dilation // window.stride if len(taps) > 1 else 1
        found.append((taps, Window(window.steps, len(taps), count, 1, dilation, before) if taps else None))
    return found


def to_input(y: Node, w: Node, windows: Windows, **params: Any) -> Node:
    """One convolution for each phase of the strides, so that no zeros are multiplied, and their results interleaved."""
    rank, lead = len(windows), y.ndim - len(windows) - 2
    groups_inside = (*range(lead, lead + rank + 1), *range(lead), y.ndim - 1)  # as an image's channels lie

    def phase(w: Node, chosen: tuple[Window | None, ...]) -> Node:
        if None not in chosen:
            return forward(y, w.mT, windows=chosen, **params)
        counts = (-(-window.size // window.stride) for window in windows)
        return ir.full((*y.shape[: lead + 1], *counts, w.shape[-2]), 0, y.dtype)

    def interleaved(w: Node, chosen: tuple[Window | None, ...]) -> Node:
        if (done := len(chosen)) == rank:
            return ir.transpose(phase(w, chosen), axes=groups_inside)
        parts, axis = [], done + 1
        for taps, window in _phases(windows[done]):
            kept = ir.slice(w, axis=lead + done, start=taps.start, count=len(taps), step=taps.step) if window else w
            part = interleaved(kept, (*chosen, window))
            parts.append(part.reshape(*ir.replaced(part.shape, axis, part.shape[axis], 1)))
        return ir.concat(*parts, axis=axis + 1).reshape(*ir.replaced(part.shape, axis, part.shape[axis] * len(parts)))

    x = interleaved(w, ())
    for axis, window in enumerate(windows, 1):
        x = ir.slice(x, axis=axis, start=0, count=window.size, step=1)
    return ir.transpose(x, axes=ir.inverse_permutation(groups_inside))
