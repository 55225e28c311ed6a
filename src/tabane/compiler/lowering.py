"""Lowering a Program to kernels. Every node becomes an expression; only some expressions are stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tabane import ir
from tabane.compiler import routines, winograd
from tabane.compiler.expansion import expanded
from tabane.compiler.expressions import Expression, Form, applied, load
from tabane.compiler.fusion import Schedule
from tabane.compiler.kernels import Cut, Kernel, Product, Whole
from tabane.compiler.layout import PRODUCTS, Layout
from tabane.compiler.loops import elementwise_loop, plain_product, product_loops, reduction_loops, transposition
from tabane.compiler.views import Storage, View
from tabane.ir import Node, Program
from tabane.ir.types import HALVES, DType, Type, float32, int64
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


def _has_rows(view: View) -> bool:
    return view.strides[-1] == 1 or view.shape[-1] == 1


def _streams(value: Expression) -> list[View]:
    """The arrays of which it loads a different element for each point."""
    loaded = (part.view for part in value.parts() if part.form is Form.LOAD and part.view)
    return [view for view in dict.fromkeys(loaded) if view.storage and view.footprint == view.size]


def _crosses(view: View, guide: View) -> bool:
    """Whether the two are contiguous along different axes."""
    return 1 in view.strides and 1 in guide.strides and view.strides.index(1) != guide.strides.index(1)


def _is_one_for_each_row(source: Node, spread: Node) -> bool:
    """Whether a broadcast stretches only the last axis, so that a kernel computes the source once a row."""
    return source.size == 1 or (source.size == math.prod(spread.shape[:-1]) and source.shape[-1] == 1)


class _Lowering:
    def __init__(self, program: Program, convention: Convention) -> None:
        self.layout = Layout(program)
        self.inputs = [Storage(x.type.nbytes) for x in program.inputs]
        self.schedule = Schedule({self.inputs[i] for i in convention.donated}, convention.placed)
        self.values = {x: load(View.dense(storage, x.type)) for x, storage in zip(program.inputs, self.inputs)}
        self.outputs = set(program.outputs)
        self.tables: dict[Storage, bytes] = {}
        self._relaid: dict[tuple[View, tuple[int, ...]], View] = {}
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

    def _home(self, node: Node, suits: Callable[[View], bool] = lambda _: True) -> View:
        home = self.layout.homes.get(node)
        return home if home and suits(home) else View.fresh(node.type)

    def _aligned(self, value: Expression, guide: View) -> Expression:
        """`value`, reading copies of the arrays that lie across `guide`."""

        def relaid(view: View) -> View:
            key = view, tuple(guide.order)
            if key not in self._relaid:
                if not (kernel := transposition(copy := guide.fresh_alike(view.dtype), view)):
                    return view
                self.schedule.add(kernel)
                self._relaid[key] = copy
            return self._relaid[key]

        crossing = [view for view in _streams(value) if _crosses(view, guide)]
        return (crossing and value.moved(lambda view: relaid(view) if view in crossing else view)) or value

    def write(self, destination: View, value: Expression, is_output: bool = False) -> View:
        source = value.view if value.form is Form.LOAD else None
        if destination.size and source != destination:
            kernel = source and source.storage and transposition(destination, source)
            self.schedule.add(kernel or elementwise_loop(destination, self._aligned(value, destination)), is_output)
        return destination

    def stored(self, node: Node, suits: Callable[[View], bool] = lambda _: True) -> View:
        """A view of the node in memory, writing it there unless it is already, in a form that `suits`.

        Unless a place is planned for it, it takes the layout of its operands, so that channels-last stays so.
        """
        value = self.values[node]
        if not node.size:
            return View.fresh(node.type)
        if value.form is Form.LOAD and value.view and value.view.storage:
            if suits(value.view):
                return value.view
            # Later readers keep the original, whose layout is that of its neighbours.
            key = value.view, ()
            if key not in self._relaid or not suits(self._relaid[key]):
                self._relaid[key] = self.write(self._home(node, suits), value, node in self.outputs)
            return self._relaid[key]
        home, streams = self._home(node, suits), _streams(value)
        crossing = [view for view in streams if _crosses(view, home)]
        if crossing and (node not in self.layout.homes or len(crossing) == len(streams)):
            self.values[node] = load(self.write(crossing[0].fresh_alike(node.dtype), value))
            return self.stored(node, suits)
        self.values[node] = load(self.write(home, value, node in self.outputs))
        return home

    def _factor(self, node: Node, suits: Callable[[View], bool] = lambda _: True) -> View:
        """A product's operand. One that is only widened from 16 bits stays in them."""
        value = self.values[node]
        source = value.operands[0] if value.form is Form.APPLY and value.detail[0] == ir.cast.name else value
        view = source.view if source.form is Form.LOAD and source.dtype in HALVES and node.dtype == float32 else None
        return view if view and suits(view) else self.stored(node, suits)

    def _product(self, node: Node) -> View:
        (a, b, *starts), windows = node.operands, node.params.get("windows")
        made = functools.partial(Product, dtype=node.dtype, precision=node.params.get("precision"))
        if windows:
            lead = a.ndim - len(windows) - 2

            def as_matrices(view: View) -> View | None:
                return view.reshaped((*view.shape[:lead], math.prod(view.shape[lead:-1]), view.shape[-1]))

            home = self._home(node, lambda view: _has_rows(view) and bool(as_matrices(view)))
            left, right = self.stored(a, _has_rows), as_matrices(self._factor(b, lambda view: bool(as_matrices(view))))
            target = as_matrices(home)
            assert right and target
            product = made(left, right, windows=windows, sums_pixels=node.primitive is ir.convolution_weights)
        elif starts:
            target = home = self._home(node)
            left, right, cut = self._factor(a), self._factor(b), Cut.ROWS
            if node.primitive is routines.sorted_weights:
                left, cut = left.mT, Cut.DEPTH
            left, right = (view.broadcast((starts[0].size - 1, *view.shape[-2:])) for view in (left, right))
            product = made(left, right, cut=cut, starts=self._contiguous(starts[0]))
        else:
            target, product = plain_product(home := self._home(node), made(self._factor(a), self._factor(b)))
        for loop in product_loops(target, product):
            self.schedule.add(loop)
        return home

    def _contiguous(self, node: Node) -> View:
        return self.stored(node, lambda view: view.is_contiguous)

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
            return load(View.iota(node.size))
        if move := _movement(node):
            return self._moved(node, move)
        if primitive is ir.gather:
            return self._gather(node)
        if primitive is ir.scatter:
            return load(self._scatter(node))
        if primitive is ir.concat:
            home, axis = self._home(node), node.params["axis"]
            for part, start in zip(operands, ir.concat_offsets(operands, axis)):
                self.write(home.sliced(axis, start, part.shape[axis], 1), self.values[part])
        elif primitive is ir.unslice:
            home, (axis, start, step) = self._home(node), (node.params[key] for key in ("axis", "start", "step"))
            self.write(home, _literal(0, node.dtype))
            self.write(home.sliced(axis, start, operands[0].shape[axis], step), self.values[operands[0]])
        elif isinstance(primitive, ir.Reduction):
            home, value = self._home(node), self.values[operands[0]]
            if streams := _streams(value):
                value = self._aligned(value, min(streams, key=lambda view: view.is_contiguous))
            for loop in reduction_loops(primitive, home.broadcast(operands[0].shape), value):
                self.schedule.add(loop)
        elif primitive in PRODUCTS:
            home = self._product(node)
        else:
            (home,) = self._whole(node)
        return load(home)

    def _moved(self, node: Node, move: Callable[[View], View | None]) -> Expression:
        (source,) = node.operands
        if node.primitive is ir.broadcast and self.values[source].cost > 2 and not _is_one_for_each_row(source, node):
            self.stored(source)
        if (moved := self.values[source].moved(move)) is None:
            moved = load(self._contiguous(source)).moved(move)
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
        home = self.write(self._home(node, lambda view: view.is_contiguous), self.values[source], node in self.outputs)
        if len(indices) == 1:
            rows = self._contiguous(indices[0])
        else:
            row = self.values[indices[0]]
            for index, size in zip(indices[1:], node.shape[1:]):
                extent = load(View(None, int64, indices[0].shape, (0,) * indices[0].ndim, size))  # it may be a Length
                scaled = applied(ir.multiply, int64, [row, extent])
                row = applied(ir.add, int64, [scaled, self.values[index]])
            rows = self.write(View.fresh(Type(indices[0].shape, int64)), row)
        count, width = indices[0].size, math.prod(node.shape[len(indices) :])
        values = self._contiguous(updates).with_axes((count, width), (width, 1))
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
        has_rows = _has_rows if node.primitive in _READ_BY_ROWS else lambda _: True
        operands = [
            self._contiguous(x) if contiguous is True or i in contiguous else self.stored(x, has_rows)
            for i, x in enumerate(node.operands)
        ]
        is_dense = contiguous is True or -1 in contiguous
        results = [self._home(x, lambda view: view.is_contiguous if is_dense else _has_rows(view)) for x in wanted]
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
    return Lowered(lowering.schedule.pruned(outputs), lowering.inputs, list(filter(None, outputs)), lowering.tables)
