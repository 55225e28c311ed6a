"""Lowering matrix products, convolutions and grouped products, which are all one kind of loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from tabane import ir
from tabane.compiler import routines
from tabane.compiler.expressions import Expression, Form, load
from tabane.compiler.kernels import Cut, Loop, Product, Store
from tabane.compiler.loops import reduction_loops
from tabane.compiler.placement import Placement
from tabane.compiler.routines import part_count
from tabane.compiler.views import View, coalesced
from tabane.ir import Node
from tabane.ir.lengths import typical
from tabane.ir.types import HALVES, Type, float32

_PART_DEPTH = 1024
_SUMMED_ELEMENTS = 1 << 17  # in all the parts of a product


def _factor(placement: Placement, node: Node, suits: Callable[[View], bool] = lambda _: True) -> View:
    """An operand that is only widened from 16 bits stays in them."""
    value = placement.values[node]
    source = value.operands[0] if value.form is Form.APPLY and value.detail[0] == ir.cast.name else value
    view = source.view if source.form is Form.LOAD and source.dtype in HALVES and node.dtype == float32 else None
    return view if view and suits(view) else placement.stored(node, suits)


def _plain(destination: View, product: Product) -> tuple[View, Product]:
    """Merges leading axes, and turns the product so that the tile's vectors run along the result's memory."""
    views = destination, product.left, product.right
    if destination.shape[-1] == 1 or (destination.strides[-2] == 1 and destination.strides[-1] != 1):
        views = destination.mT, product.right.mT, product.left.mT
    lead = coalesced(destination.shape[:-2], [view.strides for view in views])
    target, left, right = (view.reshaped(lead + view.shape[-2:]) for view in views)
    assert target and left and right
    return target, product._replace(left=left, right=right)


def _loops(destination: View, product: Product) -> Iterator[Loop]:
    """A sum over all pixels into few weights is taken in parts, so that there are tasks to share."""
    value, most = Expression(Form.PRODUCT, destination.dtype), _SUMMED_ELEMENTS // typical(destination.size)
    if most < 2 or not product.sums_pixels:
        yield Loop(destination.shape, [Store(destination, value)], product)
        return
    parts = part_count(typical(product.right.shape[-2]) // _PART_DEPTH, most)
    partial = View.fresh(Type((parts, *destination.shape), destination.dtype))
    left, right = (view.broadcast((parts, *view.shape)) for view in (product.left, product.right))
    yield Loop(partial.shape, [Store(partial, value)], product._replace(left=left, right=right, cut=Cut.DEPTH))
    yield from reduction_loops(ir.reduce_sum, destination.broadcast(partial.shape), load(partial), False)


def lower_product(placement: Placement, node: Node) -> View:
    (a, b, *starts), windows = node.operands, node.params.get("windows")
    made = functools.partial(
        Product, dtype=node.dtype, precision=node.params.get("precision"), in_words="in_words" in node.params
    )
    if windows:
        lead = a.ndim - len(windows) - 2

        def as_matrices(view: View) -> View | None:
            return view.reshaped((*view.shape[:lead], math.prod(view.shape[lead:-1]), view.shape[-1]))

        home = placement.home(node, lambda view: view.has_rows and bool(as_matrices(view)))
        left = placement.stored(a, lambda view: view.has_rows)
        target, right = as_matrices(home), as_matrices(_factor(placement, b, lambda view: bool(as_matrices(view))))
        assert target and right
        product = made(left, right, windows=windows, sums_pixels=node.primitive is ir.convolution_weights)
    elif starts:
        target = home = placement.home(node)
        left, right, groups = _factor(placement, a), _factor(placement, b), starts[0].size - 2
        if node.primitive is routines.sorted_weights:
            left, right, cut = (
                left.mT.broadcast((groups, *a.shape[::-1])),
                right.broadcast((groups, *b.shape)),
                Cut.DEPTH,
            )
        else:
            right, cut = right.with_axes((groups + 1, *b.shape[1:]), right.strides), Cut.ROWS
            left = left.broadcast((groups + 1, *a.shape))
        product = made(left, right, cut=cut, starts=placement.contiguous(starts[0]))
    else:
        home = placement.home(node)
        target, product = _plain(home, made(_factor(placement, a), _factor(placement, b)))
    for loop in _loops(target, product):
        placement.schedule.add(loop)
    return home
