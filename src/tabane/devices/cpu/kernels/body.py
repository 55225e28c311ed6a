"""The body of a fused loop: its loads, arithmetic, totals and stores over one block of rows and columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tabane import ir
from tabane.compiler.expressions import Form, operation_cost
from tabane.compiler.kernels import Loop
from tabane.compiler.listing import Access, Line, Listing, Step, split
from tabane.devices.cpu.instructions import compute, fold_lanes
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    define,
    lane_numbers,
    loop,
    target,
    vectors,
    where,
)
from tabane.devices.cpu.launches import Code, Word, leading_axes, leading_offsets, round_up, view_words
from tabane.ir.types import float32, int64

_WORTH_KEEPING = 10  # instructions; a cheaper value is computed again by a later pass over the row
_CHUNK = 1024  # a row's total is a total of such chunks, which bounds its rounding error
_WIDEST = 8  # bytes


class _Varies(IntEnum):
    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2


class _Pass(NamedTuple):
    """One trip along a row. A value that needs one of the row's totals waits for the trip after it."""

    lines: list[int]
    totals: list[int]
    stores: list[int]


class _Passes:
    """When each line of a Listing is computed."""

    def __init__(self, listing: Listing) -> None:
        self.varies: list[_Varies] = []
        self.phase: list[int] = []
        cones: list[set[int]] = []
        for i, line in enumerate(listing.lines):
            own = {None: 0, Step.NOWHERE: 0, Step.ZERO: 1}.get(line.access and line.access.step, 2)
            varies = max(
                [2 if line.form in (Form.PRODUCT, Form.COLUMN_TOTAL) else own, *(self.varies[x] for x in line.operands)]
            )
            is_total = line.form is Form.ROW_TOTAL
            self.varies.append(_Varies.BY_ROW if is_total else _Varies(varies))
            self.phase.append(max((self.phase[x] for x in line.operands), default=0) + is_total)
            cones.append(
                {i}.union(*(cones[x] for x in line.operands)) if self.varies[i] is _Varies.BY_COLUMN else set()
            )

        def cost(i: int) -> int:
            return sum(
                operation_cost(line.detail[0]) for x in cones[i] if (line := listing.lines[x]).form is Form.APPLY
            )

        self.kept: dict[int, int] = {}  # a line that waits in scratch for later passes, and its place there
        self.passes: list[_Pass] = []
        computed: set[int] = set()
        for phase in range(max(self.phase) + 1):
            totals = [
                i for i, line in enumerate(listing.lines) if line.form is Form.ROW_TOTAL and self.phase[i] == phase + 1
            ]
            stores = [
                i for i, (to, x) in enumerate(listing.stores) if to.step is not Step.ZERO and self.phase[x] == phase
            ]
            needed = {listing.lines[i].operands[0] for i in totals} | {listing.stores[i][1] for i in stores}
            lines = []
            for i in reversed(range(len(listing.lines))):
                if i in needed and self.varies[i] is _Varies.BY_COLUMN:
                    lines.append(i)
                    if i in computed and cost(i) >= _WORTH_KEEPING:
                        self.kept.setdefault(i, len(self.kept))
                    else:
                        needed.update(listing.lines[i].operands)
            computed.update(lines)
            self.passes.append(_Pass(lines[::-1], totals, stores))


_passes = functools.lru_cache(maxsize=256)(_Passes)


def _reduction(line: Line) -> tuple[str, Value]:
    reduction = ir.PRIMITIVES[line.detail]
    assert isinstance(reduction, ir.Reduction)
    return reduction.combine.name, constant(reduction.identity(line.dtype), line.dtype, target().lanes(float32))


class _Cursor:
    """An access as the loops move: a pointer, or for a position a plain number."""

    def __init__(self, words: Pointer, offset: Value, access: Access) -> None:
        entry = words + 3 * access.view
        self.start, self.row_stride, self.column_stride = entry[0], entry[1], entry[2]
        self.step, self.in_memory, self.offset = access.step, access.in_memory, offset
        self.lanes = target().lanes(float32)

    def _position(self, row: Value | None, column: Value | None) -> Value:
        position = self.offset if row is None else self.offset + row * self.row_stride
        if column is None or self.step in (Step.NOWHERE, Step.ZERO):
            return position
        if self.step is Step.ONE:
            return position + column
        return position + column * self.column_stride + lane_numbers(self.lanes, int64) * self.column_stride

    def load(
        self, line: Line, row: Value | None, column: Value | None, mask: Value | None, shift: Value | int = 0
    ) -> Value:
        position = self._position(row, column) + shift
        consecutive = self.step is Step.ONE
        if consecutive and (position.lanes or not self.in_memory):
            position, consecutive = position + lane_numbers(self.lanes, int64), False
        if not self.in_memory:
            return (position + self.start).spread(self.lanes)
        memory = Pointer.at(self.start, line.dtype)
        if position.lanes:
            return memory.gather(position, mask)
        return (memory + position).load(self.lanes, mask) if consecutive else memory[position].spread(self.lanes)

    def store(self, value: Value, row: Value | None, column: Value | None, mask: Value | None) -> None:
        memory, position = Pointer.at(self.start, value.dtype), self._position(row, column)
        if position.lanes:
            memory.scatter(position, value, mask)
        else:
            (memory + position).store(value.lane(0) if self.step is Step.ZERO else value, mask)


def generate_body(listing: Listing) -> None:
    lines, schedule, lanes = listing.lines, _passes(listing), target().lanes(float32)
    accesses = sorted([*(line.access for line in lines if line.access), *(to for to, _ in listing.stores)])

    def body(
        words: Pointer,
        matrix: Value,
        first_row: Value,
        last_row: Value,
        first_column: Value,
        last_column: Value,
        row_part: Value,
        column_part: Value,
        scratch: Pointer,
        product_stride: Value,
    ) -> None:
        """`scratch` holds the block of the matrix product, if there is one, and otherwise the kept values."""
        part_strides, extras = words + 1 + 3 * len(accesses), words + 1 + 3 * len(accesses) + len(listing.stores)
        offsets = leading_offsets(words + words[0], matrix, len(accesses))
        cursors = {access: _Cursor(words + 1, offsets[access.view], access) for access in accesses}
        for i, (to, x) in enumerate(listing.stores):
            if lines[x].form in (Form.ROW_TOTAL, Form.COLUMN_TOTAL):
                cursors[to].offset += part_strides[i] * (column_part if lines[x].form is Form.ROW_TOTAL else row_part)
        strides = {i: extras[i] for line in lines if line.form is Form.GATHER for i in line.detail}
        values: dict[int, Value] = {}

        def evaluate(i: int, row: Value | None = None, column: Value | None = None, mask: Value | None = None) -> Value:
            line = lines[i]
            operands = [values[x] for x in line.operands]
            if line.form is Form.APPLY:
                return compute(line.detail[0], *operands, **dict(line.detail[1:]))
            if line.form is Form.LITERAL:
                if isinstance(line.detail, bytes):
                    return constant(np.frombuffer(line.detail, line.dtype)[0], line.dtype, lanes)
                return (extras + line.detail).to(line.dtype)[0].spread(lanes)
            if line.form is Form.PRODUCT:
                assert row is not None and column is not None
                return (scratch.to(line.dtype) + (row - first_row) * product_stride + (column - first_column)).load(
                    lanes, mask
                )
            if line.form is Form.COLUMN_TOTAL:
                return operands[0]
            assert line.access
            shifts = [
                (index if schedule.varies[x] is _Varies.BY_COLUMN else index.lane(0)) * strides[at]
                for x, index, at in zip(line.operands, operands, line.detail or ())
            ]
            return cursors[line.access].load(line, row, column, mask, sum(shifts))

        def kept(i: int, column: Value) -> Pointer:
            slot = scratch + schedule.kept[i] * round_up(last_column - first_column, lanes)
            return slot.to(lines[i].dtype) + (column - first_column)

        def columns(chunked: bool, finish_chunk: Callable[[], None]) -> Iterator[tuple[Value, Value | None]]:
            for start, count in (
                blocks(first_column, last_column, _CHUNK) if chunked else [(first_column, last_column - first_column)]
            ):
                yield from vectors(start, start + count, lanes)
                finish_chunk()

        def run_pass(each: _Pass, row: Value, done: set[int]) -> None:
            rules = {i: _reduction(lines[i]) for i in each.totals}
            totals, running = ({i: Variable(identity) for i, (_, identity) in rules.items()} for _ in range(2))

            def finish_chunk() -> None:
                for i, (combine, identity) in rules.items():
                    totals[i].value, running[i].value = compute(combine, totals[i].value, running[i].value), identity

            for column, mask in columns(bool(rules), finish_chunk):
                for i in each.lines:
                    waiting = i in schedule.kept and i in done
                    values[i] = kept(i, column).load(lanes) if waiting else evaluate(i, row, column, mask)
                    if i in schedule.kept and not waiting:
                        kept(i, column).store(values[i])
                for i, (combine, identity) in rules.items():
                    term = values[lines[i].operands[0]]
                    running[i].value = compute(
                        combine, term if mask is None else where(mask, term, identity), running[i].value
                    )
                for to, x in (
                    listing.stores[i] for i in each.stores
                ):  # after all loads, so an input can be overwritten
                    value = values[x]
                    if lines[x].form is Form.COLUMN_TOTAL:
                        value = compute(_reduction(lines[x])[0], value, cursors[to].load(lines[x], None, column, mask))
                    cursors[to].store(value, row, column, mask)
            for i, (combine, _) in rules.items():
                values[i] = fold_lanes(combine, totals[i].value)

        for i in range(len(lines)):
            if schedule.varies[i] is _Varies.NEVER:
                values[i] = evaluate(i)
        for to, x in listing.stores:
            if lines[x].form is Form.COLUMN_TOTAL:
                for column, mask in vectors(first_column, last_column, lanes):
                    cursors[to].store(_reduction(lines[x])[1], None, column, mask)
        for row in loop(first_row, last_row):
            done: set[int] = set()
            for phase, each in enumerate(schedule.passes):
                for i, line in enumerate(lines):
                    if (
                        schedule.varies[i] is _Varies.BY_ROW
                        and schedule.phase[i] == phase
                        and line.form is not Form.ROW_TOTAL
                    ):
                        values[i] = evaluate(i, row)
                if each.totals or each.stores:
                    run_pass(each, row, done)
                    done.update(each.lines)
            for to, x in listing.stores:
                if to.step is Step.ZERO:
                    cursors[to].store(values[x], row, None, None)

    define(body)


class Body(NamedTuple):
    name: str
    code: Code
    words: list[Word]
    cost: int  # roughly, cycles for each 16 elements
    scratch: int  # bytes for each column


def body_of(kernel: Loop) -> Body:
    listing, arguments = split(kernel)
    words = [word for view in arguments.views for word in view_words(view)]
    words += [*arguments.part_strides, *arguments.words]
    names = [
        line.detail[0] if line.form is Form.APPLY else line.detail for line in listing.lines if line.form in _NAMED
    ]
    cost = sum(operation_cost(line.detail[0]) for line in listing.lines if line.form is Form.APPLY) // 2
    cost += sum(16 if line.access.step is Step.ANY else 2 for line in listing.lines if line.access)
    return Body(
        " ".join(dict.fromkeys(names)),
        Code("body", generate_body, (listing,)),
        [1 + len(words), *words, *leading_axes(kernel.shape, arguments.views)],
        cost + 2 * len(listing.stores),
        _WIDEST * len(_passes(listing).kept),
    )


_NAMED = (Form.APPLY, Form.ROW_TOTAL, Form.COLUMN_TOTAL)
