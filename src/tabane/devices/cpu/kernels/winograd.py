"""Winograd's convolution. A task takes some tiles to their points, multiplies at each point, and comes back, all in
cache. The arithmetic is in `compiler/winograd.py`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabane.compiler import winograd
from tabane.compiler.kernels import Whole
from tabane.compiler.winograd import OUTPUTS, PANEL, POINTS
from tabane.devices.cpu.kernels.matrices import Matrix, Workspace
from tabane.devices.cpu.kernels.tile import multiply_code
from tabane.devices.cpu.kernels.windows import Axis, Image, is_within, read_windows, unravelled, window_words
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    blocks,
    first_lanes,
    function,
    larger,
    loop,
    multiply_add,
    run,
    smaller,
    target,
    when,
)
from tabane.devices.cpu.launches import (
    Code,
    Launch,
    Tasks,
    ceil_divide,
    leading_axes,
    leading_offsets,
    read,
    round_up,
)
from tabane.ir.lengths import is_fixed
from tabane.ir.types import DType, Shape

_STAGED_BYTES = 320 << 10  # of transformed tiles, which share the second-level cache with the weights
_INPUT_BLOCK = 32
_LINE = 64

Line = Callable[[Sequence[Value], Any], list[Value]]


class _Sizes(NamedTuple):
    multiply: Any
    weights: Any
    inputs: Any
    outputs: Any
    tiles: Any
    block: Any  # of tiles
    parts: Any


def _separably(line: Line, rank: int, extent: int, element: Callable[[Shape], Value]) -> dict[Shape, Value]:
    """Applies a transform of lines along every axis of a cube."""
    if not rank:
        return {(): element(())}
    slabs = [_separably(line, rank - 1, extent, lambda rest: element((i, *rest))) for i in range(extent)]  # noqa: B023
    return {
        (i, *rest): x for rest in slabs[0] for i, x in enumerate(line([slab[rest] for slab in slabs], multiply_add))
    }


class _Tile:
    """The pixels of an image that one tile covers. Those outside the image read as 0 and are not written."""

    def __init__(self, image: Image, axes: Sequence[Axis], number: Value, is_input: bool) -> None:
        example, *index = unravelled(number, [ceil_divide(axis.steps, OUTPUTS) for axis in axes])
        self._corner = [i * OUTPUTS - (axis.before if is_input else 0) for i, axis in zip(index, axes)]
        self._sizes = [axis.size if is_input else axis.steps for axis in axes]
        self.image = Image(image.at(example, *self._corner), image.strides[1:])

    def place(self, index: Shape, channel: Value, mask: Value) -> tuple[Pointer, Value]:
        for corner, i, size in zip(self._corner, index, self._sizes):
            mask &= is_within(corner + i, size)
        return self.image.at(*index) + channel, mask


def _prefetch(
    image: Image, axes: Sequence[Axis], is_input: bool, tiles: tuple[Value, Value], channels: Value, point: Value
) -> None:
    """While the products at one point keep the core busy, fetches that point's share of what comes next."""
    first, count = tiles
    for number in loop(first + point, first + count, POINTS ** len(axes)):
        tile = _Tile(image, axes, number, is_input)
        new = range(POINTS - OUTPUTS, POINTS) if is_input else range(OUTPUTS)  # its neighbours have had the others
        for channel in loop(0, channels, _LINE // image.start.dtype.itemsize):
            for index in itertools.product(new, repeat=len(axes)):
                (tile.image.at(*index) + channel).prefetch(level=2)


class _Points:
    """For each point, a matrix with a row for each tile. An extra line keeps the matrices in different cache sets."""

    def __init__(self, space: Workspace, axes: Sequence[Axis], tiles: Value, channels: Value) -> None:
        self._axes, self._lanes = axes, target().lanes(space.free.dtype)
        self._row = round_up(channels, self._lanes)
        self._all = space.matrix(POINTS ** len(axes), tiles * self._row + 16)
        self._numbers = {index: n for n, index in enumerate(itertools.product(range(POINTS), repeat=len(axes)))}

    def at(self, point: Value | int) -> Matrix:
        return Matrix(self._all.place(point), self._row)

    def fill(self, image: Image, is_input: bool, first: Value, count: Value, channels: Value) -> None:
        line, extent = (winograd.from_inputs, POINTS) if is_input else (winograd.from_outputs, OUTPUTS)
        for row in loop(0, count):
            tile = _Tile(image, self._axes, first + row, is_input)
            for channel in loop(0, channels, self._lanes):

                def pixel(index: Shape) -> Value:
                    pointer, mask = tile.place(index, channel, first_lanes(channels - channel, self._lanes))  # noqa: B023
                    return pointer.load(self._lanes, mask)

                for index, value in _separably(line, len(self._axes), extent, pixel).items():
                    self.at(self._numbers[index]).place(row, channel).store(value)

    def drain(self, image: Image, first: Value, count: Value, channels: Value) -> None:
        for row in loop(0, count):
            tile = _Tile(image, self._axes, first + row, False)
            for channel in loop(0, channels, self._lanes):

                def point(index: Shape) -> Value:
                    return self.at(self._numbers[index]).place(row, channel).load(self._lanes)  # noqa: B023

                for index, value in _separably(winograd.to_outputs, len(self._axes), POINTS, point).items():
                    pointer, mask = tile.place(index, channel, first_lanes(channels - channel, self._lanes))
                    pointer.store(value, mask)


def generate_forward(dtype: DType, rank: int) -> None:
    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        (sizes, words), space = read(_Sizes, words), Workspace(scratch, dtype)
        axes, (x, y), lead = read_windows(words, rank, [dtype] * 2)
        panel, down = smaller(round_up(sizes.outputs, 16), PANEL), ceil_divide(sizes.tiles, sizes.block)
        inputs, sums = _Points(space, axes, sizes.block, sizes.inputs), _Points(space, axes, sizes.block, panel)
        share = ceil_divide(ceil_divide(sizes.outputs, panel), sizes.parts) * panel
        for task in loop(first, last):
            group, part, block = unravelled(task, [sizes.parts, down])
            x_offset, y_offset, offset = leading_offsets(lead, group, 3)
            tiles = block * sizes.block, smaller(sizes.tiles - block * sizes.block, sizes.block)
            inputs.fill(x.moved(x_offset), True, *tiles, sizes.inputs)
            for column, count in blocks(part * share, smaller((part + 1) * share, sizes.outputs), panel):
                weights = Pointer.at(sizes.weights, dtype) + offset + column * sizes.inputs * POINTS**rank
                for point in loop(0, POINTS**rank):
                    _prefetch(y.moved(y_offset + column), axes, False, tiles, count, point)
                    with when((column + count).equals(sizes.outputs)):
                        _prefetch(
                            x.moved(x_offset), axes, True, (tiles[0] + sizes.block, sizes.block), sizes.inputs, point
                        )
                    operands = *inputs.at(point), weights + point * sizes.inputs * panel, panel
                    run(sizes.multiply, *sums.at(point)[:2], *operands, tiles[1], count, sizes.inputs, 0)
                sums.drain(y.moved(y_offset + column), *tiles, count)


def generate_weights(dtype: DType, rank: int) -> None:
    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        (sizes, words), space = read(_Sizes, words), Workspace(scratch, dtype)
        axes, (x, y), lead = read_windows(words, rank, [dtype] * 2)
        inputs = _Points(space, axes, sizes.block, smaller(sizes.inputs, _INPUT_BLOCK))
        outputs = _Points(space, axes, sizes.block, smaller(sizes.outputs, PANEL))
        width, down, across = (
            round_up(sizes.outputs, 16),
            ceil_divide(sizes.inputs, _INPUT_BLOCK),
            ceil_divide(sizes.outputs, PANEL),
        )
        for task in loop(first, last):
            group, part, row, column = unravelled(task, [sizes.parts, down, across])
            x_offset, y_offset, offset = leading_offsets(lead, group, 3)
            row, column = row * _INPUT_BLOCK, column * PANEL
            rows, columns = smaller(sizes.inputs - row, _INPUT_BLOCK), smaller(sizes.outputs - column, PANEL)
            sums = (
                Pointer.at(sizes.weights, dtype) + offset + (part * POINTS**rank * sizes.inputs + row) * width + column
            )
            start, stop = (sizes.tiles * (part + i) // sizes.parts for i in (0, 1))
            for tile in loop(start, larger(stop, start + 1), sizes.block):  # with no tiles, it stores zeros
                count = smaller(stop - tile, sizes.block)
                inputs.fill(x.moved(x_offset + row), True, tile, count, rows)
                outputs.fill(y.moved(y_offset + column), False, tile, count, columns)
                for point in loop(0, POINTS**rank):
                    _prefetch(x.moved(x_offset + row), axes, True, (tile + count, count), rows, point)
                    _prefetch(y.moved(y_offset + column), axes, False, (tile + count, count), columns, point)
                    operands = *inputs.at(point).T, *outputs.at(point)[:2], rows, columns, count, tile - start
                    run(sizes.multiply, sums + point * sizes.inputs * width, width, *operands)


def winograd_launch(kernel: Whole, threads: int) -> Launch:
    windows, is_forward = kernel.node.params["windows"], kernel.node.primitive is winograd.convolution
    x, second, result = *kernel.operands, *kernel.results
    y, weights = (result, second) if is_forward else (second, result)
    rank, inputs, outputs = len(windows), x.shape[-1], y.shape[-1]
    (*lead, examples), points = x.shape[: -rank - 1], POINTS**rank
    tiles, groups = examples * winograd.tiles_of(windows), math.prod(lead)
    staged = round_up(inputs if is_forward else min(inputs, _INPUT_BLOCK), 16) + round_up(min(outputs, PANEL), 16)
    block = max(24, min(_STAGED_BYTES // (points * staged * x.dtype.itemsize), 48) // 24 * 24)
    if is_forward:
        enough = not is_fixed(tiles * groups) or tiles * groups >= 4 * threads * block
        parts = 1 if enough else min(threads, ceil_divide(outputs, PANEL))
        tasks = Tasks(groups * parts, tiles, block)
    else:
        parts = weights.shape[len(lead)]
        tasks = Tasks(groups * parts, inputs, _INPUT_BLOCK, outputs, PANEL)
    sizes = _Sizes(multiply_code(x.dtype), weights, inputs, outputs, tiles, block, parts)
    return Launch(
        f"{kernel.node.primitive} {x.shape} x {outputs} outputs",
        Code("kernel", generate_forward if is_forward else generate_weights, (x.dtype, rank)),
        [*sizes, *window_words(windows, [x, y]), *leading_axes((*lead, 1, 1), [x, y, weights])],
        tasks,
        groups * tiles * points * (inputs + 16) * ceil_divide(outputs, 32),
        points * (block * staged + 32) * x.dtype.itemsize,
    )
