"""Expressions: what a kernel computes for each point of its loops, from strided loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any

from tabane import ir
from tabane.compiler.views import View
from tabane.ir.types import DType, Shape


class Form(StrEnum):
    LITERAL = "literal"  # `detail` is its bytes
    LOAD = "load"  # of `view`; `detail` says whether it is one number whatever the sizes are
    GATHER = "gather"  # of `view`, moved on by each operand times its stride in `detail`
    APPLY = "apply"  # `detail` is an elementwise primitive's name and parameters
    PRODUCT = "product"  # the element of the matrix product that the kernel has just computed
    ROW_TOTAL = "row_total"  # the operand reduced along the last axis; `detail` is the reduction's name
    COLUMN_TOTAL = "column_total"  # likewise, along the axis before it


_EXPENSIVE = 12


def operation_cost(name: str) -> int:
    """Roughly, the vector instructions of an elementwise primitive."""
    primitive = ir.PRIMITIVES[name]
    assert isinstance(primitive, ir.Elementwise)
    if primitive is ir.threefry:
        return 8 * _EXPENSIVE
    return _EXPENSIVE if primitive.libm or name in ("sigmoid", "floor_divide", "remainder", "fmod") else 1


class Expression:
    __slots__ = ("below", "detail", "dtype", "form", "operands", "view")

    def __init__(
        self,
        form: Form,
        dtype: DType,
        detail: Any = None,
        operands: tuple[Expression, ...] = (),
        view: View | None = None,
    ) -> None:
        self.form, self.dtype, self.detail, self.operands, self.view = form, dtype, detail, operands, view
        # A dict keeps order, so that whatever is decided from it is the same in every run.
        self.below: dict[Expression, None] = {}
        for operand in operands:
            self.below |= operand.below
            self.below[operand] = None

    def parts(self) -> Iterator[Expression]:
        """Every distinct subexpression, operands first, and this one last."""
        yield from self.below
        yield self

    def views(self) -> list[View]:
        return [part.view for part in self.parts() if part.view]

    @property
    def cost(self) -> int:
        return sum(operation_cost(part.detail[0]) for part in self.parts() if part.form is Form.APPLY)

    def rewritten(self, leaf: Callable[[Expression, tuple[Expression, ...]], Expression | None]) -> Expression | None:
        """This with each load and gather replaced by `leaf(it, its new operands)`, or None if that gives None."""
        new: dict[Expression, Expression] = {}
        for part in self.parts():
            operands = tuple([new[operand] for operand in part.operands])
            if part.view:
                if (replacement := leaf(part, operands)) is None:
                    return None
                new[part] = replacement
            else:
                new[part] = (
                    part if operands == part.operands else Expression(part.form, part.dtype, part.detail, operands)
                )
        return new[self]

    def moved(self, move: Callable[[View], View | None]) -> Expression | None:
        """This seen through a movement primitive, or None if some load cannot be."""

        def leaf(part: Expression, operands: tuple[Expression, ...]) -> Expression | None:
            assert part.view
            view = move(part.view)
            return view and Expression(part.form, part.dtype, part.detail, operands, view)

        return self.rewritten(leaf)

    def gathered(self, indices: Sequence[Expression], shape: Shape) -> Expression:
        """This with its leading axes indexed. The indices are expressions over the result's `shape`."""

        def leaf(part: Expression, operands: tuple[Expression, ...]) -> Expression:
            assert part.view
            kept = part.view.strides[len(indices) :]
            strides, shift = [0] * (len(shape) - len(kept)) + list(kept), 0
            terms = list(zip(operands, part.detail)) if operands else []
            for index, stride in zip(indices, part.view.strides):
                if index.form is Form.LOAD and index.view and not index.view.storage:  # a position is just a stride
                    strides = [mine + stride * its for mine, its in zip(strides, index.view.strides)]
                    shift += stride * index.view.offset
                elif stride:
                    terms.append((index, stride))
            view = part.view.with_axes(shape, strides, shift)
            if not terms:
                return Expression(Form.LOAD, part.dtype, part.form is Form.LOAD and part.detail, view=view)
            operands, steps = zip(*terms)
            return Expression(Form.GATHER, part.dtype, steps, operands, view)

        found = self.rewritten(leaf)
        assert found
        return found


def load(view: View) -> Expression:
    return Expression(Form.LOAD, view.dtype, not view.shape, view=view)


def applied(primitive: ir.Primitive, dtype: DType, operands: Sequence[Expression], /, **params: Any) -> Expression:
    return Expression(Form.APPLY, dtype, (primitive.name, *params.items()), tuple(operands))
