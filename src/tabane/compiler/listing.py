"""A Loop split into its code, which recurs, and its sizes, strides and constants, which are run-time arguments."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from tabane.compiler.expressions import Expression, Form, operation_cost
from tabane.compiler.kernels import Loop
from tabane.compiler.views import View
from tabane.ir.lengths import is_fixed
from tabane.ir.types import FLOATS, DType

_SHORT_ROW = 64


class Step(StrEnum):
    """How an access moves along a row. Nothing else about its strides is part of the code."""

    NOWHERE = "nowhere"  # one element for the whole kernel
    ZERO = "zero"  # one element for each row
    ONE = "one"
    ANY = "any"


class Access(NamedTuple):
    view: int  # its place among the arguments' views
    step: Step
    in_memory: bool  # otherwise the position is the value
    is_same_row: bool = False  # for every row. Only a tall listing tells.


class Line(NamedTuple):
    """An Expression whose operands are earlier lines. Literals and gather strides index the arguments' words."""

    form: Form
    dtype: DType
    detail: Any
    operands: tuple[int, ...]
    access: Access | None


class Listing(NamedTuple):
    lines: tuple[Line, ...]
    stores: tuple[tuple[Access, int], ...]
    is_tall: bool  # its rows are so short that the inner loop should go down the columns


class Arguments(NamedTuple):
    views: list[View]
    part_strides: list[int]  # one for each store
    words: list[int]


def _is_built_in(literal: Expression) -> bool:
    """These constants make instructions cheaper, and never stand for a size that may change."""
    value = np.frombuffer(literal.detail, literal.dtype)[0]
    return not value or (literal.dtype in FLOATS and not np.isfinite(value))


def _is_tall(loop: Loop) -> bool:
    """Short rows of light work spend more on starting each row than on its arithmetic."""
    if loop.product or loop.column_parts or loop.shape[-2] == 1 or not is_fixed(loop.shape[-1]):
        return False
    is_light = all(operation_cost(part.detail[0]) == 1 for part in loop.parts() if part.form is Form.APPLY)
    return is_light and loop.shape[-1] <= _SHORT_ROW


def split(loop: Loop) -> tuple[Listing, Arguments]:
    is_tall = _is_tall(loop)
    lines: list[Line] = []
    arguments = Arguments([], [], [])
    known: dict[tuple[Any, ...], int] = {}
    line_of: dict[Expression, int] = {}

    def word(value: int) -> int:
        arguments.words.append(value)
        return len(arguments.words) - 1

    def access(view: View, step: Step) -> Access:
        arguments.views.append(view)
        return Access(len(arguments.views) - 1, step, view.storage is not None, is_tall and not view.strides[-2])

    def operand(part: Expression) -> int:
        if part.form is not Form.LITERAL:
            return line_of[part]
        # Each use has its own word, so that the code is the same when two constants happen to be equal.
        detail = part.detail if _is_built_in(part) else word(int.from_bytes(part.detail, "little", signed=True))
        lines.append(Line(Form.LITERAL, part.dtype, detail, (), None))
        return len(lines) - 1

    for part in loop.parts():
        if part.form is Form.LITERAL:
            continue
        key = (part.form, part.dtype, part.detail, part.view, *(line_of.get(x, x.detail) for x in part.operands))
        if key not in known:
            operands, detail, where = tuple(map(operand, part.operands)), part.detail, None
            if part.view:
                step = {0: Step.ZERO, 1: Step.ONE}.get(part.view.strides[-1], Step.ANY)
                where = access(part.view, Step.NOWHERE if part.detail is True else step)
                detail = tuple(map(word, part.detail)) if operands else None
            known[key] = len(lines)
            lines.append(Line(part.form, part.dtype, detail, operands, where))
        line_of[part] = known[key]

    stores = []
    for store in loop.stores:
        stride = store.view.strides[-1]
        step = Step.ZERO if not stride and loop.shape[-1] > 1 else Step.ONE if stride in (0, 1) else Step.ANY
        stores.append((access(store.view, step), operand(store.value)))
        arguments.part_strides.append(store.part_stride)
    return Listing(tuple(lines), tuple(stores), is_tall), arguments
