"""primitiv's operators and shape rules on engine tensors, laid out as `layout` describes.

A rule of several steps is compiled, so it records one call, and checks shapes only when it is traced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import tabane as tb
from tabane.nn import functional as F
from tabane.primitiv.arguments import unsigned_list
from tabane.primitiv.layout import Stored, deepened, extent, from_stored, shape_of, stored, trimmed
from tabane.primitiv.shape import Shape

Rule = Callable[..., tb.Tensor]
Pair = tuple[int, int]  # a setting for dims 0 and 1
_FUSED_TERMS = 8  # longer sums are stacked, so that each new length does not make a new program
_EXACT_INTEGERS = 1 << 24  # in float32


def compiled_for(count: int) -> Callable[[Rule], Rule]:
    """Compiles a rule once for each value of its last `count` arguments, which are hashable settings."""

    def decorate(rule: Rule) -> Rule:
        @functools.lru_cache(maxsize=1024)
        def specialised(*settings: Any) -> Rule:
            return tb.compile(lambda *operands: rule(*operands, *settings))

        return lambda *arguments: specialised(*arguments[-count:])(*arguments[:-count])

    return decorate


def refusal(name: str, error: Exception, operands: list[tb.Tensor]) -> RuntimeError:
    """An error of the engine's, in primitiv's terms."""
    by_batch = {x.batch_size: x for x in operands if x.batch_size}
    if len(by_batch) > 1:
        first, second, *_ = map(shape_of, by_batch.values())
        return RuntimeError(f"{name} needs batch sizes that match or are 1, got {first} and {second}.")
    return RuntimeError(str(error))


def check_elementwise(name: str, a: tb.Tensor, b: tb.Tensor) -> None:
    if a.shape != b.shape and a.shape and b.shape:
        raise RuntimeError(
            f"{name} needs equal dimensions or a scalar, got {shape_of(a)} and {shape_of(b)}; see broadcast()."
        )


def power(base: Any, exponent: Any) -> tb.Tensor:
    if isinstance(exponent, float) and abs(exponent) > _EXACT_INTEGERS:  # float32 would lose an odd power's sign
        return tb.power(base.astype(tb.float64), exponent).astype(tb.float32)
    return tb.power(base, exponent)


@tb.compile
def selu(x: tb.Tensor, a: float, s: float) -> tb.Tensor:
    return F.elu(x, a) * s


@tb.compile
def matmul(a: tb.Tensor, b: tb.Tensor) -> tb.Tensor:
    if a.ndim > 2 or b.ndim > 2 or extent(a, 1) != extent(b, 0):
        raise RuntimeError(f"matmul needs matrices [m,k] and [k,n], got {shape_of(a)} and {shape_of(b)}.")
    return trimmed(deepened(b, 1) @ deepened(a, 2))


def _check_window(name: str, x: tb.Tensor, taps: Pair, padding: Pair, stride: Pair, dilation: Pair) -> None:
    if x.ndim > 3:
        raise RuntimeError(f"{name} needs an input [height,width,channels], got {shape_of(x)}.")
    if not all((*taps, *stride, *dilation)):
        raise RuntimeError(f"{name} needs a window, stride and dilation above 0, got {taps}, {stride} and {dilation}.")
    if any((taps[dim] - 1) * dilation[dim] >= extent(x, dim) + 2 * padding[dim] for dim in (0, 1)):
        raise RuntimeError(
            f"{name} needs a window that fits in the padded input, got {taps} with dilation {dilation} "
            f"for {shape_of(x)} with padding {padding}."
        )


@compiled_for(3)
def conv2d(x: tb.Tensor, w: tb.Tensor, padding: Pair, stride: Pair, dilation: Pair) -> tb.Tensor:
    _check_window("conv2d", x, (extent(w, 0), extent(w, 1)), padding, stride, dilation)
    if w.ndim > 4 or extent(w, 2) != extent(x, 2):
        raise RuntimeError(
            f"conv2d needs an input [h,w,c] and a kernel [u,v,c,k], got {shape_of(x)} and {shape_of(w)}."
        )
    kernel = tb.flip(deepened(w, 4), (-2, -1))
    return trimmed(F.conv2d(deepened(x, 3), kernel, None, stride[::-1], padding[::-1], dilation[::-1]))


@compiled_for(3)
def max_pool2d(x: tb.Tensor, taps: Pair, padding: Pair, stride: Pair) -> tb.Tensor:
    _check_window("max_pool2d", x, taps, padding, stride, (1, 1))
    return trimmed(tb.window_max(deepened(x, 4), taps[::-1], stride=stride[::-1], padding=padding[::-1]).values)


@tb.compile
def transpose(x: tb.Tensor) -> tb.Tensor:
    if x.ndim > 2:
        raise RuntimeError(f"transpose needs a matrix or a vector, got {shape_of(x)}.")
    return trimmed(deepened(x, 2).T)


def flatten(x: tb.Tensor) -> tb.Tensor:
    return tb.flatten(x) if x.ndim > 1 else x


@compiled_for(1)
def reshape(x: tb.Tensor, target: Stored) -> tb.Tensor:
    if from_stored(target).volume() != x.size or target[1] not in (None, x.batch_size):
        raise RuntimeError(
            f"reshape needs the same volume, and the same batch or 1, got {shape_of(x)} to {from_stored(target)}."
        )
    return x.reshape(target[0])


@compiled_for(2)
def broadcast(x: tb.Tensor, dim: int, size: int) -> tb.Tensor:
    if extent(x, dim) != 1 or not size:
        raise RuntimeError(f"broadcast widens a dim of size 1, got dim {dim} of {shape_of(x)} and size {size}.")
    return tb.broadcast_to(x, stored(shape_of(x).resize_dim(dim, size))[0])


def window(x: tb.Tensor, dim: int, lower: int, upper: int) -> tb.Tensor:
    # Not compiled: the engine's indexing makes one program of a window that slides.
    size = extent(x, dim)
    if not lower < upper <= size:
        raise RuntimeError(
            f"slice needs lower < upper <= {size} on dim {dim} of {shape_of(x)}, got {lower} and {upper}."
        )
    if upper - lower == size:
        return x
    axis = x.ndim - 1 - dim
    if axis == 0 and upper - lower == 1:
        return trimmed(x[lower])
    return x[(slice(None),) * axis + (slice(lower, upper),)]


@functools.lru_cache(maxsize=1024)
def _check_joinable(shapes: tuple[tuple[int, ...], ...], dim: int) -> None:
    first, *others = (Shape(shape[::-1]) for shape in shapes)
    for other in others:
        if not first.has_same_loo_dims(other, dim):
            raise RuntimeError(f"concat needs equal dimensions except on {dim}, got {first.dims()} and {other.dims()}.")


def concat(*arguments: Any) -> tb.Tensor:
    parts: list[tb.Tensor]
    *parts, dim = arguments
    if len(parts) == 1:
        return parts[0]
    shapes = tuple(dict.fromkeys([x.shape for x in parts]))
    _check_joinable(shapes, dim)
    if len(shapes) == 1 and len(shapes[0]) == dim:
        return tb.stack(parts)
    return tb.concat([deepened(x, dim + 1) for x in parts], -1 - dim)


def _checked_ids(name: str, x: tb.Tensor, ids: Any, dim: int) -> Any:
    """The ids as an operand: a number if all examples share it, or else an array."""
    ids = unsigned_list(name, ids)
    if not ids or (len(ids) > 1 and x.batch_size not in (None, len(ids))):
        raise RuntimeError(f"{name} needs one id, or one for each example of {shape_of(x)}, got {len(ids)}.")
    if max(ids) >= extent(x, dim):
        raise RuntimeError(f"{name} needs ids below {extent(x, dim)} on dim {dim} of {shape_of(x)}, got {max(ids)}.")
    return ids[0] if len(ids) == 1 else np.array(ids)


def _each_example(ids: Any, beside: tb.Tensor) -> Any:
    return tb.batched(ids.to(beside.device)) if isinstance(ids, tb.Tensor) else ids


@compiled_for(1)
def _pick(x: tb.Tensor, ids: Any, dim: int) -> tb.Tensor:
    found = tb.take(deepened(x, dim + 1), _each_example(ids, x), -1 - dim, allow_negative=False)
    return trimmed(tb.expand_dims(found, -1 - dim))


def pick(x: tb.Tensor, ids: Any, dim: int) -> tb.Tensor:
    return _pick(x, _checked_ids("pick", x, ids, dim), dim)


@compiled_for(1)
def _label_loss(x: tb.Tensor, ids: Any, dim: int) -> tb.Tensor:
    scores = tb.moveaxis(deepened(x, dim + 1), -1 - dim, -1)
    labels = tb.full(scores.shape[:-1], _each_example(ids, x), tb.int64, x.device)
    return trimmed(tb.expand_dims(F.cross_entropy(scores, labels, reduction="none", axis=-1), -1 - dim))


def label_loss(x: tb.Tensor, ids: Any, dim: int) -> tb.Tensor:
    return _label_loss(x, _checked_ids("softmax_cross_entropy", x, ids, dim), dim)


@compiled_for(1)
def distribution_loss(x: tb.Tensor, t: tb.Tensor, dim: int) -> tb.Tensor:
    if x.shape != t.shape:
        raise RuntimeError(f"softmax_cross_entropy needs equal dimensions, got {shape_of(x)} and {shape_of(t)}.")
    losses = F.cross_entropy(deepened(x, dim + 1), deepened(t, dim + 1), reduction="none", axis=-1 - dim)
    return trimmed(tb.expand_dims(losses, -1 - dim))


def _along_dim(function: Rule, **options: Any) -> Rule:
    return compiled_for(1)(lambda x, dim: trimmed(function(deepened(x, dim + 1), -1 - dim, **options)))


sum_along = _along_dim(tb.sum, keepdims=True)
mean_along = _along_dim(tb.mean, keepdims=True)
logsumexp = _along_dim(tb.logsumexp, keepdims=True)
softmax = _along_dim(tb.softmax)
log_softmax = _along_dim(tb.log_softmax)
argmax = _along_dim(tb.argmax)
argmin = _along_dim(tb.argmin)


@tb.compile
def _few_added(terms: tuple[tb.Tensor, ...], averaged: bool) -> tb.Tensor:
    total = functools.reduce(tb.add, terms)
    return total / len(terms) if averaged else total


def added(*arguments: Any) -> tb.Tensor:
    """The elementwise sum of all but the last argument, or their mean if that is true."""
    terms, averaged = arguments[:-1], arguments[-1]
    widest = next((x for x in terms if x.shape), terms[0])
    for x in terms:
        check_elementwise("mean" if averaged else "sum", widest, x)
    if len(terms) <= _FUSED_TERMS:
        return _few_added(terms, averaged)
    pile = tb.stack([x if x.shape == widest.shape else tb.broadcast_to(x, widest.shape) for x in terms])
    return pile.mean(0) if averaged else pile.sum(0)


def _across_batch(rule: Rule) -> Rule:
    compiled = tb.compile(rule)
    return lambda x: x if x.batch_size is None else compiled(x)


batch_sum = _across_batch(tb.Tensor.batch_sum)
batch_mean = _across_batch(tb.Tensor.batch_mean)


@_across_batch
def batch_normalize(x: tb.Tensor) -> tb.Tensor:
    return (x - x.batch_mean()) / tb.sqrt(x.unbatched().var(0, ddof=1) + 1e-8)


@tb.compile
def grand_total(x: tb.Tensor) -> tb.Tensor:
    return batch_sum(x).sum()


def _source(make: Rule) -> Rule:
    """A rule of (*numbers, layout, device), from a function of (shape, *numbers, dtype, device)."""

    @compiled_for(2)
    def rule(*arguments: Any) -> tb.Tensor:
        *numbers, (shape, batch), device = arguments
        x = make((batch, *shape) if batch else shape, *numbers, dtype=tb.float32, device=device)
        return tb.batched(x) if batch else x

    return rule


constant = _source(tb.full)
bernoulli = _source(tb.random.bernoulli)
normal = _source(tb.random.normal)


@_source
def uniform(shape: Any, lower: float, upper: float, **place: Any) -> tb.Tensor:
    if not lower <= upper:
        raise RuntimeError(f"uniform needs lower <= upper, got {lower} and {upper}.")
    return -tb.random.uniform(shape, -upper, -lower, **place)  # primitiv's interval is open at the other end


@_source
def log_normal(shape: Any, mean: float, sd: float, **place: Any) -> tb.Tensor:
    return tb.exp(tb.random.normal(shape, mean, sd, **place))


@_source
def gumbel(shape: Any, mu: float, beta: float, **place: Any) -> tb.Tensor:
    return tb.random.gumbel(shape, **place) * beta + mu


@_source
def identity(shape: Any, **place: Any) -> tb.Tensor:
    return tb.eye(shape[0], **place) if shape else tb.ones((), **place)
