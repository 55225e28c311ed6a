"""Operators that exist only between a Program and its kernels. They have no reference, gradient or batching rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tabane.ir import Primitive
from tabane.ir.types import Type, int64
from tabane.ir.windows import steps_of, taps_of


class Routine(Primitive):
    def __init__(self, name: str, infer: Callable[..., Any]) -> None:
        self.name, self.infer, self.heavy = name, infer, True


def part_count(wanted: int, most: int = 32) -> int:
    """Into how many parts to cut a sum: a power of two, and two if allowed, so a small batch needs the same kernels."""
    return 1 << max(min(max(wanted, 2), most, 32), 1).bit_length() - 1


# A convolution of x (examples, *sizes, channels) and w (*taps, channels) in which each channel is a group.
depthwise = Routine("depthwise", lambda x, w, windows: Type((x.shape[0], *steps_of(windows), x.shape[-1]), x.dtype))
# Its weights' cotangent, as a sum of `parts`.
depthwise_weights = Routine(
    "depthwise_weights", lambda x, y, windows, parts: Type((parts, *taps_of(windows), x.shape[-1]), x.dtype)
)

# A stable sort of choices: the rows in order, each row's place in that order, and where each group starts and ends.
sort_choices = Routine("sort_choices", lambda choices, groups: [choices, choices, Type((groups + 1,), int64)])
# `grouped_matmul` and `grouped_weights` without leading axes, for rows that are sorted, given those starts. The last
# group is of the rows that chose no matrix.
sorted_matmul = Routine("sorted_matmul", lambda x, w, starts, **params: Type((x.shape[0], w.shape[2]), x.dtype))
sorted_weights = Routine(
    "sorted_weights", lambda x, y, starts, **params: Type((starts.size - 2, x.shape[1], y.shape[1]), x.dtype)
)
