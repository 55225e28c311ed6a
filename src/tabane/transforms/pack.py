"""Packing: the Program for one example becomes the Program for many, whose lengths differ along one axis.

A value with such an axis is held as Rows: all the examples' rows one after another, with no padding. Work that treats
each row alike is then simply batched over the rows. What crosses rows has a rule in `ragged.py`. The packed Program
mentions no example's length, so examples whose Programs differ only in that get the very same one, and can be grouped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabane import ir
from tabane.ir import Node, Program, per_program
from tabane.ir.types import DType, Shape, Type, int64
from tabane.transforms import ragged
from tabane.transforms.ragged import Rows, Unpackable
from tabane.transforms.segments import Segments

SHARED, EACH = -2, -1  # an operand's role; any other is the axis along which the examples differ
_ALONG_AN_AXIS = (ir.slice, ir.unslice, ir.concat, ir.cumsum, ir.cumprod, ir.argsort)


class Packed(NamedTuple):
    """The Program takes the operands and then `tables`. Examples lie one after another in each, in row-major order."""

    program: Program
    tables: tuple[tuple[int, Any], ...]  # (segments, name of a table), or (index into `numbers`, dtype)
    lengths: tuple[int, ...]  # this example's, for each Segments
    numbers: tuple[Any, ...]
    output_axes: tuple[int, ...]  # roles


def _axis_at(shape: Shape, outer: int, length: int) -> int | None:
    """The axis that starts with `length`, when it comes after `outer` elements in row-major order."""
    fits = (axis for axis, size in enumerate(shape) if math.prod(shape[:axis]) == outer and not size % length)
    return next(fits, None)


def _operand_axes(node: Node, axis: int, length: int) -> Sequence[int | None] | None:
    """For a node that treats the rows of `axis` alike, each operand's axis of those rows, if it has one."""
    primitive, operands = node.primitive, node.operands
    if isinstance(primitive, ir.Elementwise) or primitive is ir.check_index:
        return [axis] * len(operands)
    if primitive in _ALONG_AN_AXIS:
        return None if node.params["axis"] == axis else [axis] * len(operands)
    if isinstance(primitive, ir.Reduction):
        return None if axis in node.params["axes"] else [axis]
    if primitive is ir.largest:
        return None if axis == node.ndim - 1 else [axis]
    if primitive is ir.transpose:
        return [node.params["axes"][axis]]
    if primitive is ir.reshape:
        source = _axis_at(operands[0].shape, math.prod(node.shape[:axis]), length)
        return None if source is None else [source]
    if primitive is ir.broadcast:
        source = axis - node.ndim + operands[0].ndim
        return [source if source >= 0 and operands[0].shape[source] == node.shape[axis] else None]
    if primitive is ir.matmul:
        return [None if axis == node.ndim - 1 else axis, None if axis == node.ndim - 2 else axis]
    if primitive is ir.grouped_matmul and axis == node.ndim - 2:
        return [axis, None, axis]
    if primitive is ir.gather:
        count, rank = len(operands) - 1, operands[1].ndim
        return [None, *[axis] * count] if axis < rank else [axis - rank + count, *[None] * count]
    if primitive is ir.scatter and axis >= (count := len(operands) - 2):
        return [axis, axis - count + operands[2].ndim, *[None] * count]
    return None


class Packer:
    def __init__(self, examples: int) -> None:
        self.examples = examples
        self.segments: dict[int, Segments] = {}  # by this example's length
        self.tables: dict[tuple[int, Any], Node] = {}
        self.numbers: list[Any] = []
        self.shared: dict[Node, Node] = {}
        self.each: dict[Node, Node] = {}
        self.ragged: dict[Node, Rows] = {}
        self._spread: dict[tuple[Node, Segments, int], Node] = {}

    def segments_of(self, length: int) -> Segments:
        if not length:
            raise Unpackable("it is empty")
        return self.segments.setdefault(length, Segments(len(self.segments), length, self.examples, self.tables))

    def number(self, value: Any, dtype: DType = int64) -> Node:
        """A number of this example's, which the others may have another value for."""
        self.numbers.append(value)
        return self.tables.setdefault((len(self.numbers) - 1, dtype), ir.placeholder(Type((self.examples,), dtype)))

    def per_example(self, node: Node) -> Node:
        if node in self.ragged:
            raise Unpackable("it needs a whole sequence at each of its steps")
        return self.each.get(node) or ir.broadcast(self.shared[node], shape=(self.examples, *node.shape))

    def rows(self, node: Node, segments: Segments, axis: int) -> Node:
        """`node` cut into rows along `axis`, whether or not it depends on a ragged operand."""
        if rows := self.ragged.get(node):
            if (rows.segments, rows.axis) != (segments, axis):
                raise Unpackable("a value has two axes of varying length")
            return rows.node
        if (node, segments, axis) not in self._spread:
            self._spread[node, segments, axis] = self._cut(node, segments, axis)
        return self._spread[node, segments, axis]

    def _cut(self, node: Node, segments: Segments, axis: int) -> Node:
        """Looks through the node for where its length comes from, so that the length need not be mentioned."""
        slab, length = ragged.slab(node, segments, axis), segments.own_length
        if constant := ir.refilled(node, (segments.total, *slab)):
            return constant
        positions = segments.table("positions").reshape(segments.total, *(1,) * node.ndim)
        source = node.operands[0] if node.primitive is ir.reshape else node
        if source.primitive is ir.iota:
            outer = math.prod(node.shape[:axis])
            inner, flat = math.prod(slab) // outer, (segments.total, outer, math.prod(slab) // outer)
            row = positions.reshape(segments.total, 1, 1)
            if outer > 1:
                row = row + ir.positions(flat, 1) * segments.per_row(segments.table("lengths")).reshape(*row.shape)
            found = row * inner + ir.positions(flat, 2)
            if "start" in source.params:
                found = found + ragged.like(segments.per_row(self.number(source.params["start"])), found)
            return found.reshape(segments.total, *slab)
        if node.operands and not node.results and (axes := _operand_axes(node, axis, length)):
            return self._row_wise(node, segments, axis, axes)
        index = segments.table("positions")
        is_piece = node.primitive is ir.slice and node.operands[0] not in self.ragged
        if is_piece and slab[axis] == 1 and node.params["axis"] == axis:
            node, index = (
                node.operands[0],
                index * node.params["step"] + segments.per_row(self.number(node.params["start"])),
            )
            length = node.shape[axis]
        split = ir.replaced(node.shape, axis, length, slab[axis])
        if node in self.shared:
            return ir.gather(ir.moveaxis(self.shared[node].reshape(*split), axis, 0), index)
        stacked = ir.moveaxis(self.each[node].reshape(self.examples, *split), axis + 1, 1)
        return ir.gather(stacked, segments.table("examples"), index)

    def _row_wise(self, node: Node, segments: Segments, axis: int, axes: Sequence[int | None]) -> Node:
        assert node.primitive and node.primitive.batch
        if node.primitive is ir.gather and axes[0] is None and node.operands[0] in self.each:
            indices = [self.rows(x, segments, axis) for x in node.operands[1:]]
            examples = ragged.like(segments.table("examples"), indices[0])
            return ir.gather(self.each[node.operands[0]], examples, *indices)
        operands = []
        for x, its_axis in zip(node.operands, axes):
            if its_axis is not None:
                operands.append(self.rows(x, segments, its_axis))
            elif x in self.shared:
                operands.append(self.shared[x])
            elif node.primitive in (ir.matmul, ir.grouped_matmul) and min(x.shape[-2:]) > 1:
                raise Unpackable("each example multiplies its rows by a matrix of its own")
            else:
                operands.append(segments.per_row(self.per_example(x)))
        batched = [its_axis is not None or x not in self.shared for x, its_axis in zip(node.operands, axes)]
        if not any(batched):
            operands, batched = ir.all_batched(segments.total, batched, operands), [True] * len(batched)
        params = node.params | ({"shape": ragged.slab(node, segments, axis)} if "shape" in node.params else {})
        packed: Node = node.primitive.batch(segments.total, batched, *operands, **params)
        return packed

    def add(self, node: Node) -> None:
        assert node.primitive
        if node.primitive is ir.result:  # it came with its parent
            return
        varying = [self.ragged.get(x) for x in node.operands]
        if not any(varying):
            self._add_fixed(node)
            return
        segments = next(filter(None, varying)).segments
        for axis in range(0 if node.results else node.ndim):
            axes = None if node.shape[axis] % segments.own_length else _operand_axes(node, axis, segments.own_length)
            if axes and all(
                not rows or (rows.segments, rows.axis) == (segments, at) for rows, at in zip(varying, axes)
            ):
                self.ragged[node] = Rows(self._row_wise(node, segments, axis, axes), segments, axis)
                return
        for target, value in zip(node.results or [node], ragged.across_rows(self, node)):
            if isinstance(value, Rows):
                self.ragged[target] = value
            else:
                self.each[target] = value

    def _add_fixed(self, node: Node) -> None:
        assert node.primitive
        batched = [x in self.each for x in node.operands]
        operands = [self.each.get(x) or self.shared[x] for x in node.operands]
        if not any(batched):
            rebuilt = node.rebuilt(tuple(operands))
            self.shared.update(zip(node.results, rebuilt.results) if node.results else {node: rebuilt})
            return
        if node.primitive is ir.divide and (divisor := ir.literal(node.operands[1])) is not None:
            operands[1], batched[1] = ragged.like(self.number(divisor, node.dtype), operands[0]), True  # a mean's count
        assert node.primitive.batch
        found = node.primitive.batch(self.examples, batched, *operands, **node.params)
        self.each.update(zip(node.results, found) if node.results else {node: found})


@per_program
def _with_plain_draws(program: Program) -> Program:
    """Each call has its own key, so from here on random bits are just arithmetic on positions."""
    expansion = ir.random_bits.expansion
    assert expansion
    return program.rewritten(
        lambda x, operands: expansion(*operands, **x.params) if x.primitive is ir.random_bits else None
    )


@per_program
def pack(program: Program, examples: int, roles: tuple[int, ...], output_roles: tuple[int, ...]) -> Packed | str:
    """`program` for `examples`, which is a Length, or why that cannot be done."""
    program, packer = _with_plain_draws(program), Packer(examples)
    try:
        for x, role in zip((*program.inputs, *program.outputs), (*roles, *output_roles)):
            if role >= 0:
                packer.segments_of(x.shape[role])
        inputs = [_operand(packer, x, role) for x, role in zip(program.inputs, roles)]
        for node in program.nodes:
            if not node.size:
                raise Unpackable("it is empty")
            packer.add(node)
        outputs, axes = zip(*(_result(packer, x, role) for x, role in zip(program.outputs, output_roles)))
    except Unpackable as refusal:
        return str(refusal)
    read = set(ir.ancestors(outputs))
    tables = {key: table for key, table in packer.tables.items() if table in read}
    packed = Program.between([*inputs, *tables.values()], outputs)
    return Packed(packed, tuple(tables), tuple(packer.segments), tuple(packer.numbers), axes)


def _operand(packer: Packer, x: Node, role: int) -> Node:
    if role == SHARED:
        return packer.shared.setdefault(x, ir.placeholder(x.type))
    if role == EACH:
        return packer.each.setdefault(x, ir.placeholder(Type((packer.examples, *x.shape), x.dtype)))
    segments, outer = packer.segments_of(x.shape[role]), math.prod(x.shape[:role])
    stored = rows = ir.placeholder(Type((segments.total * outer, math.prod(x.shape[role + 1 :])), x.dtype))
    if outer > 1:  # each example is in row-major order, so its rows are interleaved
        first, count, position = _row_places(segments, outer)
        rows = ir.gather(stored, first * outer + ir.positions(first.shape, 1) * count + position)
    packer.ragged[x] = Rows(rows.reshape(segments.total, *ragged.slab(x, segments, role)), segments, role)
    return stored


def _result(packer: Packer, x: Node, role: int) -> tuple[Node, int]:
    if x not in packer.ragged and role < 0:
        return packer.per_example(x), EACH
    segments, axis = packer.ragged[x][1:] if x in packer.ragged else (packer.segments_of(x.shape[role]), role)
    rows, outer = packer.rows(x, segments, axis), math.prod(x.shape[:axis])
    if outer > 1:
        first, count, position = _row_places(segments, outer)
        within = position * outer + ir.positions(first.shape, 1)
        inner = x.size // (outer * segments.own_length)
        source = (first + ir.fmod(within, count)) * outer + ir.truncate_divide(within, count)
        rows = ir.gather(rows.reshape(segments.total * outer, inner), source)
    return rows, axis


def _row_places(segments: Segments, outer: int) -> list[Node]:
    """For each row, `outer` times over: its example's first row and length, and its position there."""
    tables = [*(segments.per_row(segments.table(name)) for name in ("offsets", "lengths")), segments.table("positions")]
    return [ir.broadcast(table.reshape(segments.total, 1), shape=(segments.total, outer)) for table in tables]
