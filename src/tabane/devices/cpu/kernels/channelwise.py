"""Windows over each channel alone, with a channel in each lane: depthwise convolution and max pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tabane import ir
from tabane.compiler import routines
from tabane.compiler.kernels import Whole
from tabane.devices.cpu.kernels.windows import (
    Axis,
    Image,
    all_within,
    is_within,
    nested,
    place_of,
    read_windows,
    unravelled,
    window_words,
)
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    constant,
    first_lanes,
    function,
    larger,
    loop,
    multiply_add,
    smaller,
    target,
    when,
    where,
)
from tabane.devices.cpu.launches import Code, Launch, Tasks, ceil_divide, read, vector_count
from tabane.ir.types import DType, bool_, int32
from tabane.ir.windows import steps_of, taps_of

_PIXELS = 8  # sums that are in flight together
_CHANNEL_BLOCK = 64


class _Sizes(NamedTuple):
    examples: Any
    channels: Any
    weights: Any  # contiguous (*taps, channels), or that for each of so many parts
    parts: Any


def _vectors(start: Value | int, stop: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
    for channel in loop(start, stop, lanes):
        yield channel, first_lanes(stop - channel, lanes)


def _lines(axes: Sequence[Axis], steps: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
    """The input lines that one output line reads: where each is, and the number of its first tap."""
    number = Variable(0)
    for taps in nested([axis.taps for axis in axes[:-1]]):
        places = list(map(place_of, axes, steps, taps))
        with when(all_within(places, [axis.size for axis in axes], constant(True, bool_))):
            yield places, number.value
        number.value += axes[-1].taps


def generate_depthwise(dtype: DType, rank: int) -> None:
    lanes = target().lanes(dtype)

    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        sizes, words = read(_Sizes, words)
        axes, (x, y), _ = read_windows(words, rank, [dtype] * 2)
        inner, weights = axes[-1], Pointer.at(sizes.weights, dtype)
        for task in loop(first, last):
            example, *steps, start = unravelled(
                task, [*(a.steps for a in axes[:-1]), ceil_divide(inner.steps, _PIXELS)]
            )
            pixels = [start * _PIXELS + i for i in range(_PIXELS)]
            for channel, mask in _vectors(0, sizes.channels, lanes):
                sums = [Variable(constant(0, dtype, lanes)) for _ in pixels]
                for places, number in _lines(axes, steps):
                    for tap in loop(0, inner.taps):
                        weight = (weights + (number + tap) * sizes.channels + channel).load(lanes, mask)
                        for pixel, total in zip(pixels, sums):
                            place = place_of(inner, pixel, tap)
                            source = x.at(example, *places, place) + channel
                            found = source.load(lanes, mask & is_within(place, inner.size))
                            total.value = multiply_add(found, weight, total.value)
                for pixel, total in zip(pixels, sums):
                    with when(pixel < inner.steps):
                        (y.at(example, *steps, pixel) + channel).store(total.value, mask)


def generate_depthwise_weights(dtype: DType, rank: int) -> None:
    lanes = target().lanes(dtype)

    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        sizes, words = read(_Sizes, words)
        axes, (x, y), _ = read_windows(words, rank, [dtype] * 2)
        inner, outer_steps = axes[-1], [axis.steps for axis in axes[:-1]]
        lines, taps = math.prod(outer_steps, start=sizes.examples), math.prod(axis.taps for axis in axes)
        for task in loop(first, last):
            part, block = unravelled(task, [ceil_divide(sizes.channels, _CHANNEL_BLOCK)])
            channels = block * _CHANNEL_BLOCK, smaller((block + 1) * _CHANNEL_BLOCK, sizes.channels)
            sums = Pointer.at(sizes.weights, dtype) + part * taps * sizes.channels
            for tap in loop(0, taps):
                for channel, mask in _vectors(*channels, lanes):
                    (sums + tap * sizes.channels + channel).store(constant(0, dtype, lanes), mask)
            for line in loop(lines * part // sizes.parts, lines * (part + 1) // sizes.parts):
                example, *steps = unravelled(line, outer_steps)
                for places, number in _lines(axes, steps):
                    for tap in loop(0, inner.taps):
                        shift = place_of(inner, 0, tap)
                        start = ceil_divide(larger(-shift, 0), inner.stride)
                        stop = smaller(ceil_divide(larger(inner.size - shift, 0), inner.stride), inner.steps)
                        masks = [
                            first_lanes(channels[1] - channels[0] - at, lanes) for at in range(0, _CHANNEL_BLOCK, lanes)
                        ]
                        totals = [Variable(constant(0, dtype, lanes)) for _ in masks]
                        for pixel in loop(start, stop):
                            pair = x.at(example, *places, place_of(inner, pixel, tap)), y.at(example, *steps, pixel)
                            for i, (mask, total) in enumerate(zip(masks, totals)):
                                a, b = ((each + channels[0] + i * lanes).load(lanes, mask) for each in pair)
                                total.value = multiply_add(a, b, total.value)
                        for i, (mask, total) in enumerate(zip(masks, totals)):
                            at = sums + (number + tap) * sizes.channels + channels[0] + i * lanes
                            at.store(at.load(lanes, mask) + total.value, mask)


def _taps(x: Image, axes: Sequence[Axis], example: Value, steps: Sequence[Value]) -> Iterator[tuple[Pointer, Value]]:
    """The pixels of one window that are inside the image, each with its tap's number."""
    for places, number in _lines(axes, steps):
        for tap in loop(0, axes[-1].taps):
            place = place_of(axes[-1], steps[-1], tap)
            with when(is_within(place, axes[-1].size)):
                yield x.at(example, *places, place), (number + tap).astype(int32)


def generate_pool(dtype: DType, rank: int) -> None:
    lanes = target().lanes(dtype)

    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        sizes, words = read(_Sizes, words)
        axes, (x, y, choices), _ = read_windows(words, rank, [dtype, dtype, int32])
        for task in loop(first, last):
            example, *steps = unravelled(task, [axis.steps for axis in axes])
            for channel, mask in _vectors(0, sizes.channels, lanes):
                best, chosen = Variable(constant(-math.inf, dtype, lanes)), Variable(constant(-1, int32, lanes))
                for pixel, number in _taps(x, axes, example, steps):
                    found, before = (pixel + channel).load(lanes, mask), best.value
                    wins = (~(found <= before) & before.equals(before)) | (chosen.value < 0)
                    best.value, chosen.value = where(wins, found, before), where(wins, number, chosen.value)
                (y.at(example, *steps) + channel).store(best.value, mask)
                (choices.at(example, *steps) + channel).store(chosen.value, mask)


def generate_unpool(dtype: DType, rank: int) -> None:
    lanes = target().lanes(dtype)

    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        """Windows may overlap, so a task has all the pixels of some channels."""
        sizes, words = read(_Sizes, words)
        axes, (y, choices, x), _ = read_windows(words, rank, [dtype, int32, dtype])
        for task in loop(first, last):
            example, block = unravelled(task, [ceil_divide(sizes.channels, _CHANNEL_BLOCK)])
            channels = block * _CHANNEL_BLOCK, smaller((block + 1) * _CHANNEL_BLOCK, sizes.channels)
            for places in nested([axis.size for axis in axes]):
                for channel, mask in _vectors(*channels, lanes):
                    (x.at(example, *places) + channel).store(constant(0, dtype, lanes), mask)
            for steps in nested([axis.steps for axis in axes]):
                for channel, mask in _vectors(*channels, lanes):
                    given, chosen = ((each.at(example, *steps) + channel).load(lanes, mask) for each in (y, choices))
                    for pixel, number in _taps(x, axes, example, steps):
                        at = pixel + channel
                        at.store(at.load(lanes, mask) + where(chosen.equals(number), given, 0), mask)


_GENERATORS: dict[ir.Primitive | None, Callable[[DType, int], None]] = {
    routines.depthwise: generate_depthwise,
    routines.depthwise_weights: generate_depthwise_weights,
    ir.max_pool: generate_pool,
    ir.max_unpool: generate_unpool,
}
CHANNELWISE = tuple(_GENERATORS)


def channelwise_launch(kernel: Whole) -> Launch:
    primitive, windows, images = kernel.node.primitive, kernel.node.params["windows"], kernel.operands + kernel.results
    (examples, *_, channels), steps, dtype = images[0].shape, steps_of(windows), images[0].dtype
    sizes = _Sizes(examples, channels, 0, 0)
    if primitive is routines.depthwise:
        sizes, tasks = (
            sizes._replace(weights=images.pop(1)),
            Tasks(examples * math.prod(steps[:-1]), steps[-1], _PIXELS),
        )
    elif primitive is routines.depthwise_weights:
        sizes = sizes._replace(parts=images[-1].shape[0], weights=images.pop())
        tasks = Tasks(sizes.parts, channels, _CHANNEL_BLOCK)
    else:
        tasks = (
            Tasks(examples * math.prod(steps))
            if primitive is ir.max_pool
            else Tasks(examples, channels, _CHANNEL_BLOCK)
        )
    return Launch(
        f"{primitive} {images[0].shape} x {taps_of(windows)} taps",
        Code("kernel", _GENERATORS[primitive], (dtype, len(windows))),
        [*sizes, *window_words(windows, images)],
        tasks,
        2 * examples * math.prod(steps + taps_of(windows)) * vector_count(channels, 16),
    )
