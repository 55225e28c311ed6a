"""Expert parallelism: each rank has some of the experts, and tokens travel to them and back by all-to-all.

No token is dropped, so a rank keeps a place for every token of the group. Only those that come are sent or multiplied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tabane import ir
from tabane.distributed.group import Group
from tabane.distributed.operators import all_gather, route
from tabane.distributed.partition import Partition, Placements, Strategy, weight_behind
from tabane.distributed.placement import Split
from tabane.distributed.steps import Step
from tabane.ir import Node
from tabane.transforms.rearranged import Rearranged


class _Routes:
    def __init__(self, choices: Node, experts: int, group: Group) -> None:
        everyones, own = all_gather(choices, group=group), experts // group.size
        owners = ir.truncate_divide(everyones, own)
        self.choices = ir.where(ir.equal(owners, group.rank), everyones - group.rank * own, own).reshape(everyones.size)
        there, back = (functools.partial(_routed, owners=owners, group=group, back=back) for back in (False, True))
        self.rows = Rearranged(there, back, self.choices)


def _routed(x: Node, owners: Node, group: Group, back: bool) -> Node:
    return route(x, owners, group=group, back=back)


def expert_parallel() -> Strategy:
    """For one Program, whose products with the same choices share their routes."""
    routes_of: Callable[[Node, int, Group], _Routes] = functools.cache(_Routes)

    def strategy(partition: Partition, node: Node, placements: Placements) -> Step | None:
        group = partition.group
        if node.primitive is not ir.grouped_matmul or node.ndim != 2 or not weight_behind(node.operands[1]):
            return None
        experts = node.operands[1].shape[0]

        def run(x: Node, w: Node, choices: Node) -> Node:
            routes = routes_of(choices, experts, group)
            return routes.rows.back(ir.grouped_matmul(routes.rows.there(x), w, routes.choices, **node.params))

        return Step((None, Split(0), None), None, run) if experts % group.size == 0 else None

    return strategy
