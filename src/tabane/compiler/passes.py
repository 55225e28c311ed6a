"""When each line of a Listing is computed: once, once a row, or in one of several passes along the row."""

from __future__ import annotations

import functools
from enum import IntEnum
from typing import NamedTuple

from tabane.compiler.expressions import Form, operation_cost
from tabane.compiler.listing import Line, Listing, Step

_WORTH_KEEPING = 10  # instructions; a cheaper value is computed again by a later pass


class Varies(IntEnum):
    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2


class Pass(NamedTuple):
    """One trip along a row. A value that needs one of the row's totals waits for the trip after it."""

    before: list[int]  # lines with one value for the row, which can be computed by now
    recalled: list[int]  # lines that an earlier pass kept in scratch memory
    lines: list[int]
    totals: list[int]
    stores: list[int]


def _own_variation(line: Line) -> Varies:
    if line.access:
        return {Step.NOWHERE: Varies.NEVER, Step.ZERO: Varies.BY_ROW}.get(line.access.step, Varies.BY_COLUMN)
    return Varies.BY_COLUMN if line.form in (Form.PRODUCT, Form.COLUMN_TOTAL) else Varies.NEVER


def cost_of(lines: list[Line]) -> int:
    return sum(operation_cost(line.detail[0]) for line in lines if line.form is Form.APPLY)


class Passes:
    """
    Attributes:
        kept: the lines that wait in scratch memory for a later pass, and their places there.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.varies: list[Varies] = []
        self._phase: list[int] = []
        self._cones: list[set[int]] = []  # what it takes to compute a line again
        for i, line in enumerate(listing.lines):
            is_total = line.form is Form.ROW_TOTAL
            varies = (
                Varies.BY_ROW if is_total else max([_own_variation(line), *(self.varies[x] for x in line.operands)])
            )
            self.varies.append(varies)
            self._phase.append(max((self._phase[x] for x in line.operands), default=0) + is_total)
            self._cones.append(
                {i}.union(*(self._cones[x] for x in line.operands)) if varies is Varies.BY_COLUMN else set()
            )
        self.kept: dict[int, int] = {}
        self.passes: list[Pass] = []
        for phase in range(max(self._phase) + 1):
            self.passes.append(self._pass(phase))

    def _pass(self, phase: int) -> Pass:
        lines, stores, _ = self._listing
        by_row = [i for i, varies in enumerate(self.varies) if varies is Varies.BY_ROW]
        found = Pass(
            before=[i for i in by_row if self._phase[i] == phase and lines[i].form is not Form.ROW_TOTAL],
            recalled=[],
            lines=[],
            totals=[i for i in by_row if self._phase[i] == phase + 1 and lines[i].form is Form.ROW_TOTAL],
            stores=[i for i, (to, x) in enumerate(stores) if to.step is not Step.ZERO and self._phase[x] == phase],
        )
        earlier = {i for each in self.passes for i in each.lines}
        needed = {lines[i].operands[0] for i in found.totals} | {stores[i][1] for i in found.stores}
        for i in reversed(range(len(lines))):
            if i not in needed or self.varies[i] is not Varies.BY_COLUMN:
                continue
            if i in earlier and cost_of([lines[x] for x in self._cones[i]]) >= _WORTH_KEEPING:
                self.kept.setdefault(i, len(self.kept))
                found.recalled.append(i)
            else:
                needed.update(lines[i].operands)
                found.lines.insert(0, i)
        return found


passes_of = functools.lru_cache(maxsize=256)(Passes)
