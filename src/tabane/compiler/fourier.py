"""Convolution by the fast Fourier transform, over overlapping tiles (overlap-save).

Each Cooley-Tukey stage is one matrix product, with its twiddle factors folded in, and spectra stay in the order in
which the stages leave them. The data is real, so the first stage keeps only half of its frequencies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tabane import ir
from tabane.ir import Node, Program
from tabane.ir.types import Array, Type
from tabane.ir.windows import Window, Windows, framed, taps_of
from tabane.transforms.grad import pull_back

_LARGEST_RADIX = 32


class Tiling(NamedTuple):
    """Along one axis."""

    length: int
    hop: int  # the outputs that a tile gets right
    tiles: int

    @staticmethod
    def of(window: Window) -> Tiling:
        overlap = (window.taps - 1) * window.dilation
        length = min(window.span, max(4 * overlap, 16))
        length = length if length <= _LARGEST_RADIX else 1 << (length - 1).bit_length()
        return Tiling(length, length - overlap, -(-(window.span - overlap) // (length - overlap)))

    @property
    def radices(self) -> list[int]:
        if self.length <= _LARGEST_RADIX:
            return [self.length]
        bits = self.length.bit_length() - 1
        stages = -(-bits // (_LARGEST_RADIX.bit_length() - 1))
        return [1 << (bits + i) // stages for i in range(stages)]


def _stages(tilings: Sequence[Tiling]) -> list[tuple[Array, Array]]:
    """For each stage, a matrix for each of the axis's frequencies so far, and those of its inverse.

    A matrix takes (real or imaginary, digit of the position) to (digit of the frequency, real or imaginary).
    """
    stages: list[tuple[Array, Array]] = []
    for tiling in tilings:
        frequencies, done = np.zeros(1), 1
        for radix in tiling.radices:
            digits = np.arange(radix if stages else radix // 2 + 1)
            frequencies = frequencies[:, None] + done * digits
            done *= radix
            turns = np.exp(-2j * np.pi * (frequencies[..., None] * np.arange(radix) % done) / done)
            turns = np.concatenate([turns, 1j * turns], -1) if stages else turns
            matrices = np.stack([turns.real, turns.imag], -2)
            counted = np.where(bool(stages) | (2 * digits % radix == 0), 1, 2)[:, None, None] / radix
            ahead, back = (each.reshape(len(turns), -1, turns.shape[-1]) for each in (matrices, matrices * counted))
            stages.append((ahead, back.mT))
            frequencies = frequencies.ravel()
    return stages


def _through(x: Node, matrices: Array, frequencies: int) -> Node:
    count, _, depth = matrices.shape
    operand = x.reshape(frequencies // count, count, depth, x.size // (frequencies * depth))
    return ir.tabulated(matrices, x.dtype) @ operand


def _spectrum(x: Node, tilings: Sequence[Tiling]) -> tuple[Node, Node]:
    """From (*lengths, ...) to the real and imaginary parts (frequencies, ...)."""
    rest, frequencies = x.shape[len(tilings) :], 1
    for matrices, _ in _stages(tilings):
        x, frequencies = _through(x, matrices, frequencies), frequencies * matrices.shape[1] // 2
    x = x.reshape(frequencies, 2, *rest)
    real, imaginary = (ir.slice(x, axis=1, start=i, count=1, step=1).reshape(frequencies, *rest) for i in (0, 1))
    return real, imaginary


def _signal(real: Node, imaginary: Node, tilings: Sequence[Tiling]) -> Node:
    frequencies, *rest = real.shape
    x = ir.concat(*(part.reshape(frequencies, 1, *rest) for part in (real, imaginary)), axis=1)
    for _, matrices in reversed(_stages(tilings)):
        frequencies //= matrices.shape[2] // 2
        x = _through(x, matrices, frequencies)
    return x.reshape(*(tiling.length for tiling in tilings), *rest)


def _tiles(x: Node, windows: Windows, tilings: Sequence[Tiling]) -> Node:
    """From (groups, examples, *sizes, inputs) to (*lengths, groups, examples, *tiles, inputs)."""
    rank = len(windows)
    for axis, (window, (length, hop, tiles)) in enumerate(zip(windows, tilings), 2):
        x = framed(x, axis, window.before, (tiles - 1) * hop + length)
    shape = (*(each.length for each in tilings), *x.shape[:2], *(each.tiles for each in tilings))
    places = (ir.positions(shape, i) + ir.positions(shape, rank + 2 + i) * each.hop for i, each in enumerate(tilings))
    return ir.gather(x, ir.positions(shape, rank), ir.positions(shape, rank + 1), *places)


def forward(x: Node, w: Node, windows: Windows) -> Node:
    rank, tilings = len(windows), list(map(Tiling.of, windows))
    (*lead, examples), (inputs, outputs) = x.shape[: -rank - 1], w.shape[-2:]
    groups, tiles = math.prod(lead), [tiling.tiles for tiling in tilings]
    x = _tiles(x.reshape(groups, *x.shape[len(lead) :]), windows, tilings)
    x = x.reshape(*x.shape[:rank], groups, examples * math.prod(tiles), inputs)
    w = ir.moveaxis(w.reshape(groups, *w.shape[len(lead) :]), 0, rank)
    for axis, (window, tiling) in enumerate(zip(windows, tilings)):
        w = ir.unslice(w, axis=axis, start=0, size=tiling.length, step=window.dilation)
    (x_real, x_imaginary), (w_real, w_imaginary) = _spectrum(x, tilings), _spectrum(w, tilings)
    times = ir.multiply if inputs == 1 else ir.matmul
    real = times(x_real, w_real) + times(x_imaginary, w_imaginary)  # the weights' conjugate, since they are not flipped
    y = _signal(real, times(x_imaginary, w_real) - times(x_real, w_imaginary), tilings)
    for axis, tiling in enumerate(tilings):
        y = ir.slice(y, axis=axis, start=0, count=tiling.hop, step=1)
    y = y.reshape(*y.shape[:rank], groups, examples, *tiles, outputs)
    y = ir.transpose(y, axes=(rank, rank + 1, *(axis for i in range(rank) for axis in (rank + 2 + i, i)), y.ndim - 1))
    y = y.reshape(*lead, examples, *(tiling.tiles * tiling.hop for tiling in tilings), outputs)
    for axis, window in enumerate(windows, len(lead) + 1):
        y = ir.slice(y, axis=axis, start=0, count=window.steps, step=window.stride)
    return y


def to_weights(x: Node, y: Node, windows: Windows) -> Node:
    w = Type((*x.shape[: -len(windows) - 2], *taps_of(windows), x.shape[-1], y.shape[-1]), x.dtype)
    program = Program.trace(lambda x, w: forward(x, w, windows), [x.type, w])
    _, found = pull_back(program, 0b10, [x, ir.full(w.shape, 0, w.dtype)], [y], [y])  # linear, so it reads only x
    assert found
    return found
