"""What the functions over (N, C, *sizes) share: one definition for 1, 2 and 3 spatial axes, and padding."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from tabane.ir.errors import ShapeError
from tabane.ir.types import Shape
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import integers, is_sequence

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Sizes = int | Sequence[int]
_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}
PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # with their names in `tb.pad`


class Space(NamedTuple):
    """A function's or layer's name, for its errors, and its number of spatial axes."""

    name: str
    rank: int

    def each(self, what: str, given: Any) -> tuple[Any, ...]:
        """A setting for each axis, from one for all or one for each."""
        settings = tuple(given) if is_sequence(given) else (given,)
        if len(settings) not in (1, self.rank):
            raise ValueError(f"{self.name} needs one {what}, or one for each of {self.rank} axes, got {given}.")
        return settings * (self.rank // len(settings))

    def sizes(self, what: str, given: Any, least: int = 1) -> Shape:
        sizes = integers(f"{self.name}'s {what}", self.each(what, given))
        if min(sizes) < least:
            raise ValueError(f"{self.name} needs its {what} to be {least} or more, got {given}.")
        return sizes

    def channel_axis(self, x: Tensor) -> int:
        """1 after a batch axis, and 0 without one."""
        if (axis := x.ndim - self.rank - 1) not in (0, 1):
            axes = _AXES[self.rank]
            raise ShapeError(f"{self.name} needs an input (N, C, {axes}) or (C, {axes}), got shape {x.shape}.")
        return axis

    def with_batch_axis(self, x: Tensor) -> Tensor:
        return x if self.channel_axis(x) else x[None]

    def shaped_as(self, y: Tensor, x: Tensor) -> Tensor:
        """Undoes `with_batch_axis(x)` on a result."""
        return y if self.channel_axis(x) else y.reshape(y.shape[1:])


def for_each_rank(
    function: Callable[Concatenate[Space, _Arguments], _Result],
) -> tuple[Callable[_Arguments, _Result], ...]:
    """From `conv(space, ...)`, the functions `conv1d(...)`, `conv2d(...)` and `conv3d(...)`, compiled."""
    signature = inspect.signature(function)

    def of_rank(rank: int) -> Callable[_Arguments, _Result]:
        space = Space(f"{function.__name__.strip('_')}{rank}d", rank)

        @functools.wraps(function)
        def bound(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            return function(space, *args, **kwargs)

        bound.__name__ = bound.__qualname__ = space.name
        vars(bound)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
        return compile(bound)

    return tuple(map(of_rank, _AXES))


def channel_axis(name: str, x: Tensor, axis: int | None) -> int:
    """For a function of any rank: the channels follow the batch axis, so they come first if that is hidden."""
    if axis is None:
        axis = 0 if x.batch_size is not None or x.ndim == 1 else 1
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"{name} needs an input with channels on axis {axis}, got shape {x.shape}.")
    return int(axis) % x.ndim


def check_groups(name: str, groups: int, *channels: int) -> None:
    if groups < 1 or any(count % groups for count in channels):
        counts = " and ".join(map(str, channels))
        raise ShapeError(f"{name} needs a number of groups that divides the channels, got {groups} for {counts}.")


def along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    """`vector` reshaped to broadcast along one axis of `x`."""
    return vector.reshape(vector.shape + (1,) * (x.ndim - 1 - axis))


@compile
def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Adds a border: `pad` is (before, after) for the last axis, then for the one before it, and so on.

    A negative width crops. `mode` is "constant", "reflect", "replicate" or "circular".
    """
    x, widths = ops.asarray(input), integers("pad", pad)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ShapeError(f"pad needs a pair of widths for each of the last axes of shape {x.shape}, got {widths}.")
    if mode != "constant" and mode not in PAD_MODES:
        raise ValueError(f"pad's mode is one of constant, {', '.join(PAD_MODES)}, got {mode!r}.")
    if mode != "constant" and value:
        raise ValueError(f"pad takes a value only with mode='constant', got {value} with mode={mode!r}.")
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2]))[::-1]
    cuts = [(max(-before, 0), max(-after, 0)) for before, after in pairs]
    if any(sum(cut) > size for cut, size in zip(cuts, x.shape)):
        raise ShapeError(f"pad cannot crop more than there is, got {widths} for shape {x.shape}.")

    def cropped(x: Tensor) -> Tensor:
        return x[tuple(slice(before, size - after) for (before, after), size in zip(cuts, x.shape))]

    def padded(x: Tensor) -> Tensor:
        borders = [(max(before, 0), max(after, 0)) for before, after in pairs]
        return ops.pad(x, borders, PAD_MODES.get(mode, mode), constant_values=0 if value is None else value)

    # As in PyTorch, a circular border repeats only what is kept, while a mirror also shows what is cropped.
    return padded(cropped(x)) if mode == "circular" else cropped(padded(x))
