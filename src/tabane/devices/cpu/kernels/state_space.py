"""The selective scan, with a channel in each lane. A task has one matrix of each operand, and its state stays in cache.

The gradient keeps the state before every chunk of positions, and computes a chunk's states again when it gets there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tabane import ir
from tabane.compiler.kernels import Whole
from tabane.devices.cpu.instructions import compute, fold_lanes
from tabane.devices.cpu.kernels.copy import copy_code
from tabane.devices.cpu.kernels.matrices import Matrix, Workspace, clear, matrix_words, read_matrices
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    first_lanes,
    function,
    loop,
    multiply_add,
    run,
    smaller,
    target,
)
from tabane.devices.cpu.launches import Code, Launch, Tasks, ceil_divide, read, round_up
from tabane.ir.lengths import padded
from tabane.ir.types import DType

_CHUNK = 16


class _Sizes(NamedTuple):
    copy: Any
    length: Any
    size: Any
    channels: Any


class _Task:
    def __init__(self, words: Pointer, scratch: Pointer, dtype: DType, index: Value, count: int) -> None:
        self.sizes, rest = read(_Sizes, words)
        self.dtype, self.lanes, self.space = dtype, target().lanes(dtype), Workspace(scratch, dtype)
        self.inputs, self.steps, rates, self.writes, self.reads, first, *self.others = read_matrices(
            rest, index, [dtype] * count
        )
        self.rates, self.state = self.staged(rates), self.staged(first)

    def new_state(self) -> Matrix:
        return self.space.matrix(self.sizes.size, self.sizes.channels + self.lanes)

    def copy(self, out: Matrix, source: Matrix, pad: bool = False) -> Matrix:
        run(self.sizes.copy, *out[:2], *source, self.sizes.size, self.sizes.channels, int(pad))
        return out

    def staged(self, source: Matrix) -> Matrix:
        return self.copy(self.new_state(), source, pad=True)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        for channel in loop(0, self.sizes.channels, self.lanes):
            yield channel, first_lanes(self.sizes.channels - channel, self.lanes)

    def row(self, matrix: Matrix, t: Value, channel: Value, mask: Value | None = None) -> Value:
        return (matrix.place(t) + channel).load(self.lanes, mask)

    def advance(
        self, t: Value, channel: Value, mask: Value, before: Matrix, after: Matrix
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Takes one vector of channels past position `t`, giving each part's number, decay and new state."""
        given, step = (self.row(each, t, channel, mask) for each in (self.inputs, self.steps))
        for n in loop(0, self.sizes.size):
            decay = compute("exp", step * self.row(self.rates, n, channel))
            state = multiply_add(decay, before.place(n).load(self.lanes), given * self.writes.place(t, n)[0])
            after.place(n).store(state)
            yield n, decay, state

    def zeros(self) -> Variable:
        return Variable(constant(0, self.dtype, self.lanes))


def _from(matrix: Matrix, channel: Value) -> Matrix:
    return matrix._replace(start=matrix.start + channel)


def generate_forward(dtype: DType) -> None:
    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        for index in loop(first, last):
            task = _Task(words, scratch, dtype, index, 8)
            y, last_state = task.others
            for t in loop(0, task.sizes.length):
                for channel, mask in task.vectors():
                    total, state = task.zeros(), _from(task.state, channel)
                    for n, _, found in task.advance(t, channel, mask, state, state):
                        total.value = multiply_add(found, task.reads.place(t, n)[0], total.value)
                    (y.place(t) + channel).store(total.value, mask)
            task.copy(last_state, task.state)


def _add_product(at: Pointer, a: Value, b: Value) -> None:
    at.store(multiply_add(a, b, at.load(a.lanes)))


def generate_backward(dtype: DType) -> None:
    @function
    def kernel(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        for index in loop(first, last):
            task = _Task(words, scratch, dtype, index, 14)
            to_y, to_last, to_inputs, to_steps, to_rates, to_writes, to_reads, to_first = task.others
            length, size, lanes = task.sizes.length, task.sizes.size, task.lanes
            carried, rate_sums = task.staged(to_last), task.new_state()
            clear(rate_sums.start, size * rate_sums.row_stride)
            # Each has a vector for every position of a chunk and part of the state.
            states, decays, write_sums, read_sums = (
                task.space.matrix((_CHUNK + 1) * size, constant(lanes, size.dtype)) for _ in range(4)
            )
            saved = task.new_state()  # the first of as many as there are chunks

            for start, count in blocks(0, length, _CHUNK):
                task.copy(saved.at(start // _CHUNK * size), task.state, pad=True)
                for t in loop(start, smaller(start + count, (length - 1) // _CHUNK * _CHUNK)):
                    for channel, mask in task.vectors():
                        state = _from(task.state, channel)
                        list(task.advance(t, channel, mask, state, state))

            for from_end in loop(0, ceil_divide(length, _CHUNK)):
                chunk = (length - 1) // _CHUNK - from_end
                start, count = chunk * _CHUNK, smaller(length - chunk * _CHUNK, _CHUNK)
                for sums in (write_sums, read_sums):
                    clear(sums.start, count * size * lanes)
                for channel, mask in task.vectors():
                    for n in loop(0, size):
                        states.place(n).store(task.row(saved, chunk * size + n, channel))
                    for i in loop(0, count):
                        before, to_out = states.at(i * size), task.row(to_y, start + i, channel, mask)
                        for n, decay, after in task.advance(start + i, channel, mask, before, before.at(size)):
                            decays.place(i * size + n).store(decay)
                            _add_product(read_sums.place(i * size + n), after, to_out)
                    for back in loop(0, count):
                        t, here = start + count - 1 - back, (count - 1 - back) * size
                        given, step, to_out = (task.row(x, t, channel, mask) for x in (task.inputs, task.steps, to_y))
                        to_given, to_step = task.zeros(), task.zeros()
                        for n in loop(0, size):
                            to_state = multiply_add(to_out, task.reads.place(t, n)[0], task.row(carried, n, channel))
                            to_given.value = multiply_add(to_state, task.writes.place(t, n)[0], to_given.value)
                            _add_product(write_sums.place(here + n), to_state, given)
                            to_before = to_state * decays.place(here + n).load(lanes)
                            carried.place(n, channel).store(to_before)
                            to_exponent = to_before * states.place(here + n).load(lanes)
                            to_step.value = multiply_add(to_exponent, task.row(task.rates, n, channel), to_step.value)
                            _add_product(rate_sums.place(n, channel), to_exponent, step)
                        for out, total in ((to_inputs, to_given), (to_steps, to_step)):
                            (out.place(t) + channel).store(total.value, mask)
                for i in loop(0, count):
                    for n in loop(0, size):
                        for out, sums in ((to_writes, write_sums), (to_reads, read_sums)):
                            out.place(start + i, n)[0] = fold_lanes("add", sums.place(i * size + n).load(lanes)).lane(0)
            task.copy(to_rates, rate_sums)
            task.copy(to_first, carried)


def selective_scan_launch(kernel: Whole) -> Launch:
    views, is_forward = kernel.operands + kernel.results, kernel.node.primitive is ir.selective_scan
    (*lead, length, channels), size, dtype = views[0].shape, views[2].shape[-2], views[0].dtype
    state = size * round_up(channels + 16, 16)
    elements = 2 * state if is_forward else (4 + padded(length, _CHUNK) // _CHUNK) * state + 64 * (_CHUNK + 1) * size
    return Launch(
        f"{kernel.node.primitive} {views[0].shape} x {size}",
        Code("kernel", generate_forward if is_forward else generate_backward, (dtype,)),
        [*_Sizes(copy_code(dtype), length, size, channels), *matrix_words(views)],
        Tasks(math.prod(lead)),
        math.prod(lead) * length * (state // 2),
        elements * dtype.itemsize,
    )
