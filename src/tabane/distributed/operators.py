"""Collectives as primitives. Each one's gradient is its transpose.

So the cotangent of a value that several ranks hold alike is the sum of theirs, and every rank's loss counts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tabane.distributed.group import Group
from tabane.ir import Node, Primitive, effects
from tabane.ir.types import Array, Type

Wait = Callable[[], Array]


class _Action(NamedTuple):
    start: Callable[..., Wait]
    params: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Array) -> Wait:
        return self.start(*arrays, **dict(self.params))


def _collective(
    name: str, infer: Callable[..., Type], start: Callable[..., Wait], transpose: Callable[..., Node], **flags: Any
) -> Primitive:
    def expansion(*operands: Node, **params: Any) -> Node:
        ticket = effects.begin(*operands, action=_Action(start, tuple(params.items())))
        return effects.finish(ticket, type=infer(*(x.type for x in operands), **params))

    def gradient(g: Node, y: Node, x: Node, *others: Node, **params: Any) -> list[Node | None]:
        return [transpose(g, *others, **params), *[None] * len(others)]

    def reference(*arrays: Array, **params: Any) -> Array:
        return start(*map(np.array, arrays), **params)()

    return Primitive(
        name, infer, reference, gradient, expansion=expansion, marker=True, collective=True, listed=False, **flags
    )


def _gather(name: str, **flags: Any) -> Primitive:
    return _collective(
        name,
        lambda x, group, of="": Type((group.size, *x.shape), x.dtype),
        lambda x, group, of="": group.all_gather(x, name=of or name).wait,
        lambda g, **params: reduce_scatter(g, **params),
        **flags,
    )


all_gather = _gather("all_gather", heavy=True)
# For weights, which the backward pass gathers again instead of keeping. `of` names one, so that ranks which take
# different branches fail, and do not join the shards of different weights.
gather_weight = _gather("gather_weight", transient=True)
reduce_scatter: Primitive = _collective(
    "reduce_scatter",
    lambda x, group, of="": Type(x.shape[1:], x.dtype),
    lambda x, group, of="": group.reduce_scatter(x, name=of or "reduce_scatter").wait,
    lambda g, **params: all_gather(g, **params),
    heavy=True,
)
all_reduce: Primitive = _collective(
    "all_reduce",
    lambda x, group: x,
    lambda x, group: group.all_reduce(x, name="all_reduce").wait,
    lambda g, group: all_reduce(g, group=group),
    heavy=True,
)

# An operand that every rank has alike. Whatever made it knows nothing of ranks, so each gets the whole gradient.
replicated: Primitive = Primitive(
    "replicated",
    lambda x, group: x,
    lambda x, group: x,
    lambda g, y, x, group: [all_reduce(g, group=group) / group.size],
    expansion=lambda x, group: x,
    marker=True,
    listed=False,
)


def _start_shift(x: Array, group: Group, by: int, fill: float | None) -> Wait:
    def neighbour(rank: int) -> int | None:
        return rank % group.size if fill is None or 0 <= rank < group.size else None

    work = group.exchange(x, neighbour(group.rank + by), neighbour(group.rank - by), name="shift")
    return lambda: np.full_like(x, fill) if (found := work.wait()) is None else found


# Each rank gets the value of the rank `by` before it: round a ring, or else with `fill` at the ends.
shift: Primitive = _collective(
    "shift",
    lambda x, group, by, fill: x,
    _start_shift,
    lambda g, group, by, fill: shift(g, group=group, by=-by, fill=None if fill is None else 0.0),
    transient=True,
)


def _start_routing(x: Array, owners: Array, group: Group, back: bool) -> Wait:
    """`owners` (ranks, rows) names the rank to which each row of each rank goes. Only those rows travel."""
    leaving = [np.flatnonzero(owners[group.rank] == rank) for rank in range(group.size)]
    arriving = [np.flatnonzero(row == group.rank) + rank * len(row) for rank, row in enumerate(owners)]
    sent, received = (arriving, leaving) if back else (leaving, arriving)
    work = group.all_to_all([x[rows] for rows in sent], list(map(len, received)), name="route_tokens")

    def wait() -> Array:
        found = np.zeros((owners.shape[1] if back else owners.size, *x.shape[1:]), x.dtype)
        for rows, values in zip(received, work.wait()):
            found[rows] = values
        return found

    return wait


# Sends each row to its owner, which keeps a place for every row of every rank, and zeros where none came; or `back`.
route: Primitive = _collective(
    "route",
    lambda x, owners, group, back: Type((owners.shape[1] if back else owners.size, *x.shape[1:]), x.dtype),
    _start_routing,
    lambda g, owners, group, back: route(g, owners, group=group, back=not back),
    heavy=True,
)
