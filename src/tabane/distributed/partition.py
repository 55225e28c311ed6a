"""Partitioning: a Program that every rank of a group would run whole becomes the one that computes this rank's share.

A strategy says where splitting starts. From there placements flow forward, and what a split node needs of unsplit
values flows backward, so those are computed in part too. What has no rule gets whole operands, which is always right.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tabane import ir
from tabane.distributed.group import Group
from tabane.distributed.placement import Split, joined, own_part, weight
from tabane.distributed.steps import RESULT, Step, step
from tabane.ir import Node, Program
from tabane.transforms.checkpoint import transients

_LOOK_AHEAD = 300  # nodes
Placements = Sequence[Split | None]
Strategy = Callable[["Partition", Node, Placements], Step | None]


def weight_behind(node: Node) -> Node | None:
    """The weight of which `node` is a view."""
    while node.primitive in (*ir.VIEWS, ir.cast, ir.checkpoint_start):
        node = node.operands[0]
    return node if node.primitive is weight else None


class Partition:
    """
    Attributes:
        program: this rank's, with the same inputs and outputs.
        weights: by number, the weights of which this rank needs only one part.
        is_idle: whether nothing could be split.
    """

    def __init__(self, program: Program, group: Group, strategy: Strategy) -> None:
        self.group, self._strategy = group, strategy
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in program.nodes:
            for operand in node.operands:
                self.users[operand].append(node)
        self.weights: dict[int, Split] = {}
        self._placed: dict[Node, Split] = {}
        self._steps: dict[Node, Step] = {}
        for node in program.nodes:
            if node.primitive is not ir.result and (found := self._chosen(node)):
                self._take(node, found)
        self.is_idle = not self._steps
        self._follow_needs(program)
        self.program = self._emitted(program)

    def _take(self, node: Node, found: Step) -> None:
        self._steps[node] = found
        self._placed |= dict.fromkeys(node.results or [node], found.result) if found.result else {}

    def _chosen(self, node: Node) -> Step | None:
        placements = [self._placed.get(x) for x in node.operands]
        return self._strategy(self, node, placements) or self.following(node, placements)

    def following(self, node: Node, placements: Placements) -> Step | None:
        """The step that keeps the largest split operand as it is."""
        split = sorted(((at, x) for at, x in enumerate(placements) if x), key=lambda each: -node.operands[each[0]].size)
        return next(filter(None, (step(node, at, x, self.group) for at, x in split)), None)

    def spreads(self, start: Node, split: Split, ends: Callable[[Node], bool] = lambda _: False) -> bool:
        """Whether what follows `start` could run with it so split, until that is summed away or reaches the `ends`."""
        placed, queue = {start: split}, [(x.serial, x) for x in dict.fromkeys(self.users[start])]
        seen = set(self.users[start])
        heapq.heapify(queue)
        while queue and len(seen) < _LOOK_AHEAD:
            _, node = heapq.heappop(queue)
            placements = [placed.get(x) for x in node.operands]
            if ends(node):
                continue
            found = self.following(node, placements)
            if not found or any(has and has != wants for has, wants in zip(placements, found.wanted)):
                return False
            for result in (node.results or [node]) if found.result else ():
                assert found.result
                placed[result] = found.result
                for user in set(self.users[result]) - seen:
                    seen.add(user)
                    heapq.heappush(queue, (user.serial, user))
        return True

    def _follow_needs(self, program: Program) -> None:
        needs: defaultdict[Node, set[Split | None]] = defaultdict(set, {x: {None} for x in program.outputs})
        for node in reversed(program.nodes):
            if node.primitive is ir.result:
                continue
            split = next(iter(needs[node])) if len(needs[node]) == 1 and node not in self._steps else None
            if found := split and self._in_part(node, split):
                self._take(node, found)
            wanted = self._steps[node].wanted if node in self._steps else [None] * len(node.operands)
            for operand, placement in zip(node.operands, wanted):
                needs[operand].add(placement)

    def _in_part(self, node: Node, split: Split) -> Step | None:
        if node.primitive is not weight:
            return step(node, RESULT, split, self.group)
        self.weights[node.params["number"]] = split
        others = tuple(each for each in node.params["splits"] if each != (self.group, split))
        if others == node.params["splits"]:
            return None
        return Step((None,), split, lambda stored: weight(stored, **node.params | {"splits": others}))

    def _emitted(self, program: Program) -> Program:
        values: dict[tuple[Node, Split | None], Node] = {(x, None): x for x in program.inputs}

        def placed_as(node: Node, wanted: Split | None) -> Node:
            if (node, wanted) not in values:
                if wanted:
                    values[node, wanted] = own_part(placed_as(node, None), wanted, self.group.size, self.group.rank)
                else:
                    values[node, None] = joined(values[node, self._placed[node]], self._placed[node], self.group)
            return values[node, wanted]

        for node in program.nodes:
            if node.primitive is ir.result:
                continue
            found = self._steps.get(node) or _unsplit(node)
            made = found.run(*map(placed_as, node.operands, found.wanted))
            results = (made.results if isinstance(made, Node) else made) if node.results else [made]
            values.update(((x, found.result), new) for x, new in zip(node.results or [node], results))
        return Program.between(program.inputs, [placed_as(x, None) for x in program.outputs])


def _unsplit(node: Node) -> Step:
    return Step((None,) * len(node.operands), None, lambda *operands: node.rebuilt(operands))


def partitioned(program: Program, strategies: Mapping[Group, Strategy]) -> tuple[Program, dict[Group, Partition]]:
    """Partitions for one group after another, and then gathers whatever is still needed of each weight."""
    # A draw's other operands only make it cover a hidden batch, which it does by now.
    program = program.rewritten(
        lambda x, operands: ir.random_bits(operands[0], **x.params) if x.primitive is ir.random_bits else None
    )
    partitions = {}
    for group, strategy in strategies.items():
        partitions[group] = Partition(program, group, strategy)
        program = partitions[group].program
    expansion = weight.expansion
    assert expansion
    program = program.rewritten(lambda x, operands: expansion(*operands, **x.params) if x.primitive is weight else None)
    return _just_in_time(program), partitions


def _just_in_time(program: Program) -> Program:
    """Moves each weight's gathering to its first use. Its gradient is then scattered as soon as it is complete."""
    waiting, values = transients(program), {x: x for x in program.inputs}
    for node in [*(x for x in program.nodes if x not in waiting), *program.outputs]:
        for each in ir.ancestors([node], values):
            values[each] = each.rebuilt(tuple(values[x] for x in each.operands))
    return Program.between(program.inputs, [values[x] for x in program.outputs])
