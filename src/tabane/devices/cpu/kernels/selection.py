"""The positions of each row's largest keys, in one pass: few elements beat the worst of the best so far."""

from __future__ import annotations

from typing import Any, NamedTuple

from tabane.compiler.kernels import Whole
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    function,
    larger,
    loop,
    repeat,
    smaller,
    spans,
    target,
    when,
)
from tabane.devices.cpu.launches import Code, Launch, Tasks, read, vector_count, working_space
from tabane.ir.types import DType, int64


class _Selection(NamedTuple):
    keys: Any
    out: Any
    columns: Any
    k: Any


def generate_selection(dtype: DType) -> None:
    @function
    def select(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        (given, _), best = read(_Selection, words), working_space(scratch, dtype)
        for row in loop(first, last):
            keys, out = (
                Pointer.at(given.keys, dtype) + row * given.columns,
                Pointer.at(given.out, int64) + row * given.k,
            )
            _select_row(keys, given.columns, given.k, best, out)


def _select_row(keys: Pointer, count: Value, k: Value, best: Pointer, out: Pointer) -> None:
    def insert(position: Value, last_place: Value) -> None:
        key, place = keys[position], Variable(last_place)
        with repeat(lambda: (place.value > 0) & (best[larger(place.value - 1, 0)] < key)):
            best[place.value], out[place.value] = best[place.value - 1], out[place.value - 1]
            place.value -= 1
        best[place.value], out[place.value] = key, position

    for position in loop(0, k):
        insert(position, position)
    for start, lanes, mask in spans(k, count, target().lanes(keys.dtype)):
        with when(((keys + start).load(lanes, mask) > best[k - 1]).any()):
            for position in loop(start, smaller(start + lanes, count)):
                with when(keys[position] > best[k - 1]):
                    insert(position, k - 1)


def selection_launch(kernel: Whole) -> Launch:
    (keys,), (out,), k = kernel.operands, kernel.results, kernel.node.params["k"]
    columns = keys.shape[-1]
    rows = keys.size // columns
    return Launch(
        f"largest {k} of {keys.shape}",
        Code("select", generate_selection, (keys.dtype,)),
        list(_Selection(keys, out, columns, k)),
        Tasks(rows),
        rows * (2 * vector_count(columns, 16) + 16 * k * k),
        k * keys.dtype.itemsize,
    )
