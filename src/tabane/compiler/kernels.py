"""The kernels that a device is asked to run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tabane.compiler.expressions import Expression, Form
from tabane.compiler.views import View
from tabane.ir import Node
from tabane.ir.types import DType, Shape
from tabane.ir.windows import Windows


class Store(NamedTuple):
    """A total may be taken in parts, each over one block of the reduced axis and `part_stride` after the last."""

    view: View
    value: Expression
    part_stride: int = 0


class Cut(StrEnum):
    """What each matrix along the right operand's first axis takes only a part of."""

    # The result is one matrix, whose rows the parts share out. The last part's operand is never read, and it gives 0.
    ROWS = "rows"
    DEPTH = "depth"


class Product(NamedTuple):
    """The operands may be stored in 16 bits. With `windows`, `left` is an image that stands for its patches."""

    left: View  # (..., rows, depth)
    right: View  # (..., depth, columns)
    dtype: DType
    precision: DType | None = None
    in_words: bool = False  # each element of the operands holds four int8 terms; see `quantised`
    windows: Windows | None = None
    sums_pixels: bool = False  # the patches are the columns of the left operand, not its rows
    cut: Cut | None = None
    starts: View | None = None  # of the parts, followed by the total. Without it they are equal.

    @property
    def views(self) -> list[View]:
        return [self.left, self.right, *filter(None, [self.starts])]


@dataclass(eq=False)
class Loop:
    """Stores for every point of `shape`, which is (..., rows, columns), perhaps after a matrix product of that shape.

    A row's totals can be used by the same row. Totals cut their axis into so many equal parts; 0 means no totals.
    """

    shape: Shape
    stores: list[Store]
    product: Product | None = None
    row_parts: int = 0
    column_parts: int = 0

    def parts(self) -> dict[Expression, None]:
        return {part: None for store in self.stores for part in store.value.parts()}

    def reads(self) -> Iterator[View]:
        yield from (part.view for part in self.parts() if part.view and part.view.storage)
        yield from self.product.views if self.product else ()

    def writes(self) -> Iterator[View]:
        return (store.view for store in self.stores)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_row_totals(self) -> bool:
        return any(part.form is Form.ROW_TOTAL for part in self.parts())


@dataclass(eq=False)
class Whole:
    """A primitive that a kernel, or a library, runs whole.

    `scatter` updates its one result in place, from contiguous updates (count, width) and row numbers (count,).
    """

    node: Node
    operands: list[View]
    results: list[View] = field(default_factory=list)

    def reads(self) -> Iterator[View]:
        return iter(self.operands)

    def writes(self) -> Iterator[View]:
        return iter(self.results)


class Transposition(NamedTuple):
    """A copy to matrices with contiguous rows, from matrices with contiguous columns."""

    destination: View
    source: View

    def reads(self) -> Iterator[View]:
        yield self.source

    def writes(self) -> Iterator[View]:
        yield self.destination


Kernel = Loop | Whole | Transposition
