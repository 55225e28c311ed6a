"""Checking indices, scattering rows, and sorting rows by the group that they chose."""

from __future__ import annotations

from typing import Any, NamedTuple

from tabane.compiler.kernels import Whole
from tabane.devices.cpu.instructions import compute
from tabane.devices.cpu.language import Pointer, Value, function, leave, loop, spans, target, when, where
from tabane.devices.cpu.launches import Code, Launch, Tasks, ceil_divide, read, vector_count
from tabane.ir.types import DType, float32, int64


class _Check(NamedTuple):
    indices: Any
    out: Any
    length: Any
    low: Any
    size: Any
    ignores: Any
    ignored: Any


def generate_check(dtype: DType) -> None:
    @function
    def check(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        (given, _), lanes = read(_Check, words), target().lanes(int64)
        for at, _, mask in spans(0, given.length, lanes):
            index = (Pointer.at(given.indices, dtype) + at).load(lanes, mask).astype(int64)
            ignored = index.equals(given.ignored) & given.ignores.differs(0)
            bad = ((index < (0 if dtype.kind == "u" else given.low)) | (index >= given.size)) & ~ignored
            with when((bad if mask is None else bad & mask).any()):
                leave(1)
            (Pointer.at(given.out, int64) + at).store(
                where(ignored, -1, where(index < 0, index + given.size, index)), mask
            )


def check_launch(kernel: Whole) -> Launch:
    (indices,), (out,), params = kernel.operands, kernel.results, kernel.node.params
    size, ignore = params["size"], params["ignore"]
    words = _Check(
        indices, out, indices.size, -size if params["wrap"] else 0, size, int(ignore is not None), ignore or 0
    )
    return Launch(
        f"check_index {indices.shape}", Code("check", generate_check, (indices.dtype,)), list(words), Tasks(1), 0
    )


class _Scatter(NamedTuple):
    out: Any
    updates: Any
    rows: Any
    length: Any
    width: Any
    height: Any
    shares: Any


def generate_scatter(dtype: DType, mode: str) -> None:
    lanes = target().lanes(float32)

    def combine(at: Pointer, update: Value, mask: Value | None) -> None:
        name = {"add": "add", "max": "maximum", "min": "minimum"}.get(mode)
        at.store(compute(name, at.load(update.lanes, mask), update) if name else update, mask)

    @function
    def scatter(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        """Each task owns a range of rows and applies their updates in order, so there is no race and one result."""
        given, _ = read(_Scatter, words)
        out, updates = Pointer.at(given.out, dtype), Pointer.at(given.updates, dtype)
        share = ceil_divide(given.height, given.shares)
        for i in loop(0, given.length):
            row = Pointer.at(given.rows, int64)[i]
            with when((row >= first * share) & (row < last * share)):
                with when(given.width.equals(1)):
                    combine(out + row, (updates + i).load(1), None)
                with when(given.width.differs(1)):
                    for column, _, mask in spans(0, given.width, lanes):
                        combine(
                            out + row * given.width + column,
                            (updates + i * given.width + column).load(lanes, mask),
                            mask,
                        )


def scatter_launch(kernel: Whole, threads: int) -> Launch:
    (updates, rows), (out,), mode = kernel.operands, kernel.results, kernel.node.params["mode"]
    length, width = updates.shape
    tasks = threads if width >= 16 else 1  # every task reads every index, which narrow rows cannot repay
    words = _Scatter(out, updates, rows, length, width, out.shape[0], tasks)
    code = Code("scatter", generate_scatter, (out.dtype, mode))
    return Launch(
        f"scatter_{mode} {updates.shape}", code, list(words), Tasks(tasks), 4 * length * vector_count(width, 16)
    )


class _Sort(NamedTuple):
    choices: Any
    order: Any
    ranks: Any
    starts: Any
    rows: Any
    groups: Any


def generate_sort() -> None:
    @function
    def sort(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        given, _ = read(_Sort, words)
        choices, order, ranks, starts = (Pointer.at(address, int64) for address in given[:4])
        for group in loop(0, given.groups + 1):
            starts[group] = 0
        for row in loop(0, given.rows):
            ranks[row] = starts[choices[row] + 1]
            starts[choices[row] + 1] += 1
        for group in loop(0, given.groups):
            starts[group + 1] += starts[group]
        for row in loop(0, given.rows):
            ranks[row] += starts[choices[row]]
            order[ranks[row]] = row


def sort_launch(kernel: Whole) -> Launch:
    (choices,), groups = kernel.operands, kernel.node.params["groups"]
    words = _Sort._make([choices, *kernel.results, choices.size, groups])
    return Launch(f"sort_choices {choices.shape}", Code("sort", generate_sort), list(words), Tasks(1), 0)
