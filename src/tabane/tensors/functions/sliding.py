"""Functions of sliding windows over (examples, channels, *spatial axes): convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape, int64, widened
from tabane.ir.windows import Window, Windows
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import integer, integers, is_sequence, result_dtype
from tabane.tensors.recording import apply, apply_many, wrap

_MOST_AXES = 3
_MOST_PADDING = 1 << 24  # kernels count places in 32 bits


class _Sliding(NamedTuple):
    """Each field has one entry for each spatial axis, or one for all."""

    stride: Shape
    padding: tuple[Shape, ...]
    dilation: Shape

    @staticmethod
    def of(name: str, stride: Any, padding: Any, dilation: Any) -> _Sliding:
        sides = tuple(integers(name, each) for each in (padding if is_sequence(padding) else [padding]))
        found = _Sliding(integers(name, stride), sides, integers(name, dilation))
        if min(found.stride + found.dilation, default=0) < 1:
            raise ValueError(f"{name} needs a stride and a dilation of 1 or more, got {stride} and {dilation}.")
        if any(len(each) not in (1, 2) or min(each) < 0 for each in sides):
            raise ValueError(f"{name} needs a padding of 0 or more, or a pair of them, for each axis; got {padding}.")
        if any(max(each) > _MOST_PADDING for each in sides):
            raise ValueError(f"{name} needs a padding of at most {_MOST_PADDING}, got {padding}.")
        return found

    def windows(self, name: str, sizes: Shape, taps: Shape, extra: Shape | None = None) -> Windows:
        """With `extra`, which lengthens a transposed convolution's result, `sizes` are the numbers of steps."""
        fields = self._asdict() | {"window": taps, "output_padding": extra or (0,)}
        windows = []
        for size, stride, sides, dilation, count, more in zip(sizes, *_for_each_axis(name, len(sizes), fields)):
            reach, padding = (count - 1) * dilation + 1, sides[0] + sides[-1]
            if extra is None:
                steps = (size + padding - reach) // stride + 1
            elif 0 <= more < max(stride, dilation):
                steps, size = size, (size - 1) * stride + reach - padding + more
            else:
                raise ValueError(f"{name} needs an output_padding below the stride or the dilation, got {extra}.")
            if min(size, count, steps) < 1:
                raise ShapeError(
                    f"{name} has no result for spatial axes {sizes} with a window of {taps}, dilation {self.dilation} "
                    f"and padding {self.padding}; the window must fit in the padded input, and neither may be empty."
                )
            windows.append(Window(size, count, steps, stride, dilation, sides[0]))
        return tuple(windows)


def _for_each_axis(name: str, rank: int, fields: dict[str, Sequence[Any]]) -> list[Sequence[Any]]:
    for what, given in fields.items():
        if len(given) not in (1, rank):
            raise ValueError(f"{name} needs one {what}, or one for each of {rank} spatial axes, got {len(given)}.")
    return [list(given) * (rank // len(given)) for given in fields.values()]


def _check_rank(name: str, x: Node) -> None:
    if not 1 <= x.ndim - 2 <= _MOST_AXES:
        raise ShapeError(f"{name} needs (examples, channels, ...) with 1 to {_MOST_AXES} spatial axes, got {x.shape}.")


def _check_weights(x: Node, w: Node, groups: int, transposed: bool) -> None:
    _check_rank("convolution", x)
    layout = "(in, out / groups, ...)" if transposed else "(out, in / groups, ...)"
    if (
        w.ndim != x.ndim
        or groups < 1
        or w.shape[0] % groups
        or x.shape[1] != (w.shape[1] * groups, w.shape[0])[transposed]
    ):
        raise ShapeError(
            f"convolution needs an input (examples, in, ...) and weights {layout} whose first axis is a multiple of "
            f"groups, got {x.shape} and {w.shape} with groups={groups}."
        )


def _convolution(x: Node, w: Node, sliding: _Sliding, groups: int, extra: Shape | None, algorithm: str) -> Node:
    _check_weights(x, w, groups, extra is not None)
    dtype, rank = result_dtype(x, w, floating=True), x.ndim - 2
    windows = sliding.windows("convolution", x.shape[2:], w.shape[2:], extra)
    if algorithm == "winograd" and not ir.suits_winograd(windows):
        raise ValueError(
            "Winograd's algorithm needs 3 taps, stride 1 and dilation 1 on every axis, got a window of "
            f"{w.shape[2:]}, stride {sliding.stride} and dilation {sliding.dilation}."
        )
    params = {"windows": windows, "algorithm": algorithm} | ir.exact_precision(dtype)
    x = ir.moveaxis(x.astype(widened(dtype)), 1, rank + 1)
    x = ir.moveaxis(x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups), rank + 1, 0)
    w = w.astype(x.dtype).reshape(groups, w.shape[0] // groups, *w.shape[1:])
    w = ir.transpose(w, axes=(0, *range(3, 3 + rank), 2, 1))
    if groups == 1:
        x, w = x.reshape(*x.shape[1:]), w.reshape(*w.shape[1:])
    y = (ir.convolution if extra is None else ir.convolution_transpose)(x, w, **params)
    if groups > 1:
        y = ir.moveaxis(y, 0, rank + 1).reshape(*y.shape[1:-1], groups * y.shape[-1])
    return ir.moveaxis(y, rank + 1, 1).astype(dtype)


def convolution(
    x: Any,
    weights: Any,
    /,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Any = 0,
    algorithm: str = "auto",
) -> Tensor:
    """Slides `weights` (out, in / groups, *window) over `x` (examples, in, *sizes), in 1 to 3 dimensions, unflipped.

    Each setting is one number, or one for each axis. An axis's `padding` of zeros may be a pair (before, after).
    `transposed` gives the transpose of that linear map, with weights (in, out / groups, *window).
    `algorithm` is "direct", "winograd" or "fft". By default it follows from the shapes, never from timing.
    """
    if algorithm not in ir.ALGORITHMS:
        raise ValueError(f"convolution's algorithm is one of {', '.join(ir.ALGORITHMS)}, got {algorithm!r}.")
    extra = integers("convolution", output_padding)
    if any(extra) and not transposed:
        raise ValueError(f"only a transposed convolution has an output_padding, got {output_padding}.")
    sliding, groups = _Sliding.of("convolution", stride, padding, dilation), integer("convolution", groups, "groups")
    return apply(_convolution, (x, weights), sliding, groups, extra if transposed else None, algorithm)


class WindowMax(NamedTuple):
    values: Tensor
    indices: Tensor


def _window_max(x: Node, taps: Shape, sliding: _Sliding) -> list[Node]:
    _check_rank("window_max", x)
    dtype, last = result_dtype(x, floating=True), x.ndim - 1
    windows = sliding.windows("window_max", x.shape[2:], taps)
    best, chosen = ir.max_pool(ir.moveaxis(x.astype(widened(dtype)), 1, last), windows=windows).results
    rest, places, place_stride = chosen.astype(int64), ir.full(chosen.shape, 0, int64), 1
    for axis, window in reversed(list(enumerate(windows, 1))):
        place = ir.positions(chosen.shape, axis) * window.stride + ir.fmod(rest, window.taps) * window.dilation
        places, rest = places + (place - window.before) * place_stride, ir.truncate_divide(rest, window.taps)
        place_stride *= window.size
    return [ir.moveaxis(each, last, 1) for each in (best.astype(dtype), ir.where(chosen < 0, -1, places))]


def window_max(x: Any, /, window: Any, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> WindowMax:
    """The largest element of each window over `x` (examples, channels, *sizes), with its row-major index in `sizes`.

    The settings are as for `convolution`, but padding takes no part. Ties, and so gradients, go to the first.
    """
    sliding = _Sliding.of("window_max", stride, padding, dilation)
    return WindowMax(*map(wrap, apply_many(_window_max, (x,), integers("window_max", window), sliding)))
