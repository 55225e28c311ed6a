"""Lowering a Program to kernels. Every node becomes an expression; only some expressions are stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tabane import ir
from tabane.compiler import routines, winograd
from tabane.compiler.expansion import expanded
from tabane.compiler.expressions import Expression, Form, applied, load
from tabane.compiler.kernels import Kernel, Whole
from tabane.compiler.layout import PRODUCTS
from tabane.compiler.loops import reduction_loops
from tabane.compiler.overlap import overlapped
from tabane.compiler.placement import Placement
from tabane.compiler.products import lower_product
from tabane.compiler.views import Storage, View
from tabane.ir import Node, Program
from tabane.ir.types import DType, Type, int64
from tabane.runtime.device import Convention
from tabane.transforms.scan import giving_only, scan

_LARGEST_EXPRESSION = 64
_WORTH_RECOMPUTING = 48  # vector instructions that take no longer than a round trip through memory

# What whole kernels need of their operands. The numbers are operands' places, and -1 stands for the results.
_CONTIGUOUS: dict[ir.Primitive | None, Literal[True] | tuple[int, ...]] = {
    **dict.fromkeys((ir.check_index, ir.largest, scan, routines.sort_choices), True),
    **dict.fromkeys((routines.depthwise, winograd.convolution), (1,)),
    **dict.fromkeys((routines.depthwise_weights, winograd.weights), (-1,)),
}
_READ_BY_ROWS = (ir.max_pool, ir.max_unpool, ir.selective_scan, ir.selective_scan_gradient, *_CONTIGUOUS)


class Lowered(NamedTuple):
    kernels: list[Kernel]
    inputs: list[Storage]
    outputs: list[Storage]  # each holds its output whole and in row-major order; it may be an input's, or repeat
    tables: dict[Storage, bytes]


def _literal(value: int, dtype: DType) -> Expression:
    return Expression(Form.LITERAL, dtype, np.asarray(value).astype(dtype).tobytes())


def _movement(node: Node) -> Callable[[View], View | None] | None:
    if node.primitive is ir.reshape:
        return lambda view: view.reshaped(node.shape)
    if node.primitive is ir.transpose:
        return lambda view: view.transposed(node.params["axes"])
    if node.primitive is ir.broadcast:
        return lambda view: view.broadcast(node.shape)
    return (lambda view: view.sliced(**node.params)) if node.primitive is ir.slice else None


def _is_one_for_each_row(source: Node, spread: Node) -> bool:
    """Whether a broadcast stretches only the last axis, so that a kernel computes the source once a row."""
    return source.size == 1 or (source.size == math.prod(spread.shape[:-1]) and source.shape[-1] == 1)


class _Lowering(Placement):
    def __init__(self, program: Program, convention: Convention) -> None:
        super().__init__(program, convention)
        self.tables: dict[Storage, bytes] = {}
        for node in program.nodes:
            if node.results:
                self._whole(node)
            elif not node.size:
                self.values[node] = _literal(0, node.dtype)
            elif node.primitive is not ir.result:
                self.values[node] = value = self._expression(node)
                if value.operands and self._should_store(node, value):
                    self.stored(node)

    def _should_store(self, node: Node, value: Expression) -> bool:
        if node in self.layout.stored or node in self.layout.homes or len(value.below) > _LARGEST_EXPRESSION:
            return True
        if self.layout.uses[node] == 1 or node.shape[-1:] in ((), (1,)) or node.primitive is ir.broadcast:
            return False  # a value for each row is recomputed once a row, which keeps the row's work in one kernel
        streams = {view for view in value.views() if view.storage and view.footprint == view.size}
        return len(streams) > 1 or value.cost > _WORTH_RECOMPUTING

    def _expression(self, node: Node) -> Expression:
        primitive, operands = node.primitive, node.operands
        if primitive is ir.barrier:
            self.schedule.fence()
            return self.values[operands[0]]
        if isinstance(primitive, ir.Elementwise):
            return applied(primitive, node.dtype, [self.values[x] for x in operands], **node.params)
        if primitive is ir.constant:
            return Expression(Form.LITERAL, node.dtype, node.params["bits"])
        if primitive is ir.table:
            self.tables[storage := Storage(node.type.nbytes)] = node.params["bits"]
            return load(View.dense(storage, node.type))
        if primitive is ir.iota:
            return load(View.iota(node.size)._replace(offset=node.params.get("start", 0)))
        if move := _movement(node):
            return self._moved(node, move)
        if primitive is ir.gather:
            return self._gather(node)
        if primitive is ir.scatter:
            return load(self._scatter(node))
        if primitive is ir.concat:
            home, axis = self.home(node), node.params["axis"]
            for part, start in zip(operands, ir.concat_offsets(operands, axis)):
                self.write(home.sliced(axis, start, part.shape[axis], 1), self.values[part])
        elif primitive is ir.unslice:
            home, (axis, start, step) = self.home(node), (node.params[key] for key in ("axis", "start", "step"))
            self.write(home, _literal(0, node.dtype))
            self.write(home.sliced(axis, start, operands[0].shape[axis], step), self.values[operands[0]])
        elif isinstance(primitive, ir.Reduction):
            home, value = self.home(node), self.in_one_layout(self.values[operands[0]])
            for loop in reduction_loops(primitive, home.broadcast(operands[0].shape), value):
                self.schedule.add(loop)
        elif primitive in PRODUCTS:
            home = lower_product(self, node)
        else:
            (home,) = self._whole(node)
        return load(home)

    def _moved(self, node: Node, move: Callable[[View], View | None]) -> Expression:
        (source,) = node.operands
        if node.primitive is ir.broadcast and self.values[source].cost > 2 and not _is_one_for_each_row(source, node):
            self.stored(source)
        if (moved := self.values[source].moved(move)) is None:
            moved = load(self.contiguous(source)).moved(move)
        assert moved
        return moved

    def _gather(self, node: Node) -> Expression:
        source, *indices = node.operands
        if self.values[source].operands and (source.size <= node.size or len(self.values[source].below) > 16):
            self.stored(source)
        trailing = (0,) * (source.ndim - len(indices))
        spread = [
            self.values[x].moved(lambda view: view.with_axes(node.shape, view.strides + trailing)) for x in indices
        ]
        return self.values[source].gathered(list(filter(None, spread)), node.shape)

    def _scatter(self, node: Node) -> View:
        source, updates, *indices = node.operands
        home = self.write(self.home(node, lambda view: view.is_contiguous), self.values[source], node in self.outputs)
        if len(indices) == 1:
            rows = self.contiguous(indices[0])
        else:
            row = self.values[indices[0]]
            for index, size in zip(indices[1:], node.shape[1:]):
                extent = load(View(None, int64, indices[0].shape, (0,) * indices[0].ndim, size))  # it may be a Length
                scaled = applied(ir.multiply, int64, [row, extent])
                row = applied(ir.add, int64, [scaled, self.values[index]])
            rows = self.write(View.fresh(Type(indices[0].shape, int64)), row)
        count, width = indices[0].size, math.prod(node.shape[len(indices) :])
        values = self.contiguous(updates).with_axes((count, width), (width, 1))
        target = home.with_axes((node.size // width, width), (width, 1))
        self.schedule.add(Whole(node, [values, rows.with_axes((count,), (1,))], [target]))
        return home

    def _whole(self, node: Node) -> list[View]:
        wanted: Sequence[Node] = node.results or [node]
        if node.primitive is scan:
            wanted = [x for i, x in enumerate(wanted) if i < node.params["carries"] or self.layout.uses[x]]
            body = giving_only(node.params["body"], tuple(x.params["index"] for x in wanted))
            node = scan(*node.operands, **node.params | {"body": body})
        contiguous = _CONTIGUOUS.get(node.primitive, ())
        by_rows = node.primitive in _READ_BY_ROWS
        operands = [
            self.contiguous(x)
            if contiguous is True or i in contiguous
            else self.stored(x, lambda view: view.has_rows or not by_rows)
            for i, x in enumerate(node.operands)
        ]
        is_dense = contiguous is True or -1 in contiguous
        results = [self.home(x, lambda view: view.is_contiguous if is_dense else view.has_rows) for x in wanted]
        self.schedule.add(Whole(node, operands, results))
        self.values.update(zip(wanted, map(load, results)))
        return results


def lower(program: Program, convention: Convention) -> Lowered:
    lowering = _Lowering(program := expanded(program), convention)
    borrowed = {*lowering.inputs[len(lowering.inputs) - convention.numbers :], *lowering.tables}

    def is_whole_buffer(view: View) -> bool:
        return view.is_contiguous and view.covers_storage and view.storage not in borrowed

    outputs: list[Storage | None] = []
    for x in program.outputs:
        storage = lowering.stored(x, is_whole_buffer).storage if x.size else Storage(0)
        if convention.placed and x.size and (storage in outputs or storage in lowering.inputs):
            storage = lowering.write(View.fresh(x.type), lowering.values[x]).storage
        outputs.append(storage)
    return Lowered(
        overlapped(lowering.schedule.pruned(outputs)), lowering.inputs, list(filter(None, outputs)), lowering.tables
    )
