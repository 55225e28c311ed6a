"""The body of a fused loop: its loads, arithmetic, totals and stores over one block of rows and columns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tabane import ir
from tabane.compiler.expressions import Form
from tabane.compiler.kernels import Loop
from tabane.compiler.listing import Access, Line, Listing, Step, split
from tabane.compiler.passes import Pass, Varies, cost_of, passes_of
from tabane.devices.cpu.instructions import compute, fold_lanes
from tabane.devices.cpu.language import (
    Pointer,
    Span,
    Value,
    Variable,
    blocks,
    constant,
    define,
    lane_numbers,
    loop,
    spans,
    target,
    when,
    where,
)
from tabane.devices.cpu.launches import Code, Word, leading_axes, leading_offsets, round_up, view_words
from tabane.ir.types import DType, bool_, float32, int64

_CHUNK = 1024  # a row's total is a total of such chunks, which bounds its rounding error
_WIDEST = 8  # bytes
_LONG_CHAIN = 12  # instructions


def _gathered(memory: Pointer, positions: Value, mask: Value | None) -> Value:
    """A gather, which is one load where the positions turn out to be neighbours, as in a crop or a flip."""
    lanes, first = positions.lanes, positions.lane(0)
    found, is_pending = Variable(constant(0, memory.dtype, lanes)), constant(True, bool_)
    for step in (1, -1):
        strays = positions.differs(lane_numbers(lanes, int64) * step + first)
        is_run, order = ~(strays if mask is None else strays & mask).any(), range(lanes)[::step]
        with when(is_run):
            start = memory + (first - (lanes - 1) * (step < 0))
            found.value = start.load(lanes, None if mask is None else mask.shuffled(order)).shuffled(order)
        is_pending &= ~is_run
    with when(is_pending):
        found.value = memory.gather(positions, mask)
    return found.value


class _Cursor:
    """An access as the loops move. Without a row it is at the first; without a span it gives one number."""

    def __init__(self, words: Pointer, offset: Value, access: Access) -> None:
        self.start, self.row_stride, self.column_stride = (words[3 * access.view + i] for i in range(3))
        self.step, self.in_memory, self.offset = access.step, access.in_memory, offset

    def _position(self, row: Value | None, span: Span | None) -> Value:
        position = self.offset if row is None else self.offset + row * self.row_stride
        if span is None or self.step in (Step.NOWHERE, Step.ZERO):
            return position
        if self.step is Step.ONE:
            return position + span.start
        return position + span.start * self.column_stride + lane_numbers(span.lanes, int64) * self.column_stride

    def load(self, dtype: DType, row: Value | None, span: Span | None, shift: Value | int = 0) -> Value:
        position, memory = self._position(row, span) + shift, Pointer.at(self.start, dtype)
        if span and self.step is Step.ONE:
            if self.in_memory and not position.lanes:
                return (memory + position).load(span.lanes, span.mask)
            position += lane_numbers(span.lanes, int64)
        if not self.in_memory:
            return position + self.start
        if not (span and position.lanes):
            return memory[position]
        is_costly = isinstance(shift, Value) or dtype.itemsize < 4  # no instruction gathers single bytes
        return _gathered(memory, position, span.mask) if is_costly else memory.gather(position, span.mask)

    def store(self, value: Value, row: Value | None, span: Span | None) -> None:
        memory, position = Pointer.at(self.start, value.dtype), self._position(row, span)
        if span is None:
            memory[position] = value.lane(0)
        elif position.lanes:
            memory.scatter(position, value, span.mask)
        else:
            (memory + position).store(value, span.mask)


class _Block(NamedTuple):
    matrix: Value
    first_row: Value
    last_row: Value
    first_column: Value
    last_column: Value
    row_part: Value
    column_part: Value
    scratch: Pointer  # the block of the matrix product if there is one, and otherwise room for the kept lines
    product_stride: Value


class _Body:
    """Every value is a vector. One that does not vary along the row is the same in all its lanes."""

    def __init__(self, listing: Listing, words: Pointer, block: _Block) -> None:
        self.lines, self.stores, self.is_tall = listing
        self.schedule, self.block, self.lanes = passes_of(listing), block, target().lanes(float32)
        accesses = [*(line.access for line in self.lines if line.access), *(to for to, _ in self.stores)]
        offsets = leading_offsets(words + words[0], block.matrix, len(accesses))
        self.cursors = {access: _Cursor(words + 1, offsets[access.view], access) for access in accesses}
        part_strides = words + 1 + 3 * len(accesses)
        for i, (to, x) in enumerate(self.stores):
            parts = {Form.ROW_TOTAL: block.column_part, Form.COLUMN_TOTAL: block.row_part}
            if self.lines[x].form in parts:
                self.cursors[to].offset += part_strides[i] * parts[self.lines[x].form]
        self.extras = part_strides + len(self.stores)
        self.strides = {i: self.extras[i] for line in self.lines if line.form is Form.GATHER for i in line.detail}
        self.values: dict[int, Value] = {}

    def generate(self) -> None:
        block = self.block
        for i, varies in enumerate(self.schedule.varies):
            if varies is Varies.NEVER:
                self.values[i] = self._line(i, None, None).spread(self.lanes)
        if self.is_tall:
            for span in spans(block.first_column, block.last_column, self.lanes):
                self._down_columns(span)
            return
        for to, x in self.stores:
            if self.lines[x].form is Form.COLUMN_TOTAL:
                for span in spans(block.first_column, block.last_column, self.lanes):
                    self.cursors[to].store(self._identity(x), None, span)
        for row in loop(block.first_row, block.last_row):
            for each in self.schedule.passes:
                for i in each.before:
                    self.values[i] = self._line(i, row, None).spread(self.lanes)
                if each.totals or each.stores:
                    self._pass(each, row)
            for to, x in self.stores:
                if to.step is Step.ZERO:
                    self.cursors[to].store(self.values[x], row, None)

    def _down_columns(self, span: Span) -> None:
        """Totals, and whatever is the same for every row, stay in registers."""
        changing: list[int] = []
        for i, line in enumerate(self.lines):
            if self.schedule.varies[i] is Varies.NEVER:
                continue
            if (line.access and not line.access.is_same_row) or any(x in changing for x in line.operands):
                changing.append(i)
            else:
                self.values[i] = self._line(i, None, span).spread(span.lanes)
        totals = {x: Variable(self._identity(x)) for _, x in self.stores if self.lines[x].form is Form.COLUMN_TOTAL}
        for row in loop(self.block.first_row, self.block.last_row):
            for i in changing:
                self.values[i] = self._line(i, row, span).spread(span.lanes)
            for x, total in totals.items():
                total.value = self._combine(x, self.values[x], total.value)
            for to, x in self.stores:
                if x not in totals:
                    self.cursors[to].store(self.values[x], row, None if to.step is Step.ZERO else span)
        for to, x in self.stores:
            if x in totals:
                self.cursors[to].store(totals[x].value, None, span)

    def _operand(self, i: int, span: Span | None) -> Value:
        value = self.values[i]
        return value if span is None or value.lanes == span.lanes else value.lane(0).spread(span.lanes)

    def _line(self, i: int, row: Value | None, span: Span | None) -> Value:
        line, block = self.lines[i], self.block
        if line.form is Form.APPLY:
            return compute(line.detail[0], *(self._operand(x, span) for x in line.operands), **dict(line.detail[1:]))
        if line.form is Form.LITERAL:
            if isinstance(line.detail, bytes):
                return constant(np.frombuffer(line.detail, line.dtype)[0], line.dtype)
            return (self.extras + int(line.detail)).to(line.dtype)[0]
        if line.form is Form.PRODUCT:
            assert row is not None and span
            offset = (row - block.first_row) * block.product_stride + (span.start - block.first_column)
            return (block.scratch.to(line.dtype) + offset).load(span.lanes, span.mask)
        if line.form is Form.COLUMN_TOTAL:
            return self._operand(line.operands[0], span)
        assert line.access
        shift: Value | int = 0
        for x, at in zip(line.operands, line.detail or ()):
            index = self.values[x] if self.schedule.varies[x] is Varies.BY_COLUMN else self.values[x].lane(0)
            shift = index * self.strides[at] + shift
        return self.cursors[line.access].load(line.dtype, row, span, shift)

    def _reduction(self, i: int) -> ir.Reduction:
        reduction = ir.PRIMITIVES[self.lines[i].detail]
        assert isinstance(reduction, ir.Reduction)
        return reduction

    def _identity(self, i: int) -> Value:
        dtype = self.lines[i].dtype
        return constant(self._reduction(i).identity(dtype), dtype, self.lanes)

    def _combine(self, i: int, a: Value, b: Value) -> Value:
        return compute(self._reduction(i).combine.name, a, b)

    def _kept(self, i: int, span: Span) -> Pointer:
        block = self.block
        slot = block.scratch + self.schedule.kept[i] * round_up(block.last_column - block.first_column, self.lanes)
        return slot.to(self.lines[i].dtype) + (span.start - block.first_column)

    def _pass(self, each: Pass, row: Value) -> None:
        first, last = self.block.first_column, self.block.last_column
        # One vector's chain of dependent instructions would leave most of the processor's units waiting.
        is_long = cost_of([self.lines[i] for i in each.lines]) >= _LONG_CHAIN
        together = target().registers // 16 if is_long else 1
        totals = {i: Variable(self._identity(i)) for i in each.totals}
        for start, count in blocks(first, last, _CHUNK) if totals else [(first, last - first)]:
            running = {i: Variable(self._identity(i)) for i in each.totals}
            for span in spans(start, start + count, self.lanes, together):
                self._span(each, row, span, running)
            for i, total in totals.items():
                total.value = self._combine(i, total.value, running[i].value)
        for i, total in totals.items():
            self.values[i] = fold_lanes(self._reduction(i).combine.name, total.value)

    def _span(self, each: Pass, row: Value, span: Span, running: dict[int, Variable]) -> None:
        for i in each.recalled:
            self.values[i] = self._kept(i, span).load(span.lanes)
        for i in each.lines:
            self.values[i] = self._line(i, row, span)
            if i in self.schedule.kept:
                self._kept(i, span).store(self.values[i])
        for i, total in running.items():
            terms = self._operand(self.lines[i].operands[0], span)
            for term in (terms if span.mask is None else where(span.mask, terms, self._identity(i))).cut(self.lanes):
                total.value = self._combine(i, term, total.value)
        # Stores follow all the loads, so that one may overwrite an input.
        for to, x in (self.stores[i] for i in each.stores):
            value, cursor = self._operand(x, span), self.cursors[to]
            if self.lines[x].form is Form.COLUMN_TOTAL:
                cursor.store(self._combine(x, value, cursor.load(value.dtype, None, span)), None, span)
            else:
                cursor.store(value, row, span)


def generate_body(listing: Listing) -> None:
    define("body", [Pointer, *_BLOCK_TYPES], lambda words, *block: _Body(listing, words, _Block(*block)).generate())


_BLOCK_TYPES = [Pointer if name == "scratch" else Value for name in _Block._fields]


class Body(NamedTuple):
    """`code(words, *block)` computes a block, which is given as the fields of `_Block`."""

    name: str
    code: Code
    words: list[Word]
    cost: int  # roughly, cycles for each 16 elements
    scratch: int  # bytes for each column


def _name(line: Line) -> str | None:
    is_total = line.form in (Form.ROW_TOTAL, Form.COLUMN_TOTAL)
    return line.detail[0] if line.form is Form.APPLY else line.detail if is_total else None


def body_of(kernel: Loop) -> Body:
    listing, arguments = split(kernel)
    words = [word for view in arguments.views for word in view_words(view)]
    words += [*arguments.part_strides, *arguments.words]
    loads = sum(16 if line.access.step is Step.ANY else 2 for line in listing.lines if line.access)
    return Body(
        " ".join(filter(None, dict.fromkeys(map(_name, listing.lines)))),
        Code("body", generate_body, (listing,)),
        [1 + len(words), *words, *leading_axes(kernel.shape, arguments.views)],
        cost_of(list(listing.lines)) // 2 + loads + 2 * len(listing.stores),
        _WIDEST * len(passes_of(listing).kept),
    )
