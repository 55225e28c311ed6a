"""`sum(losses)` and `total += loss` record additions that each wait for the last. They are rewritten as one sum."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Sequence

from tabane import tensors
from tabane.tensors.graph import Call, Value, by_serial
from tabane.tensors.modes import changed

_SHORTEST = 8
_adds = operator.attrgetter("operation.traits.adds")
# What `getrefcount(call.operands[i])` gives when only that call holds the operand.
_SOLE_USE = sys.getrefcount([object()][0]) + 1


def _link(call: Call, additions: set[Call]) -> int | None:
    """Which operand is an earlier partial sum that nothing else uses."""
    for i in (0, 1):
        earlier = call.operands[i].call
        is_like = earlier in additions and earlier and bool(earlier.operation.wanted) == bool(call.operation.wanted)
        if is_like and call.operands[i].owner is None and sys.getrefcount(call.operands[i]) == _SOLE_USE:
            return i
    return None


def _graft(last: Call, terms: list[Value]) -> None:
    """Makes `last` the sum of the stacked terms. The new calls take their turns just before it."""
    # As in a trace, so that recording runs nothing.
    with changed(grad=bool(last.operation.wanted), eager=False, anomaly=False, tracing="a sum"):
        total = tensors.functions.stack(list(map(tensors.recording.wrap, terms))).sum(0)._value.call
    assert total
    added, given = [total], set(terms)
    for call in added:
        added += [x.call for x in call.operands if x not in given and x.call]
    for i, call in enumerate(sorted(added[1:], key=by_serial), 1):
        call.serial = last.serial - 1 + i / len(added)
    last.operation, last.operands, last.residuals = total.operation, total.operands, total.residuals


def shortened(calls: Sequence[Call]) -> bool:
    """Rewrites the long chains of additions among `calls`, and says whether there were any."""
    if len(calls) < 2 * _SHORTEST:
        return False
    additions = [call for call in itertools.compress(calls, map(_adds, calls)) if call.kept is None]
    if len(additions) < _SHORTEST:
        return False
    known = set(additions)
    links = {call: i for call in additions if (i := _link(call, known)) is not None}
    inner, found = {call.operands[i].call for call, i in links.items()}, False
    for last in links:
        if last in inner:
            continue
        call, terms = last, []
        while call in links:
            terms.append(call.operands[1 - links[call]])
            earlier = call.operands[links[call]].call
            assert earlier
            call = earlier
        if len(terms) + 1 >= _SHORTEST:
            _graft(last, [*call.operands, *reversed(terms)])
            found = True
    return found
