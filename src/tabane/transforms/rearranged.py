"""Rows that are moved for a product and moved back. What is computed row by row in between stays moved."""

from __future__ import annotations

import math
from collections.abc import Callable

from tabane import ir
from tabane.ir import Node

Move = Callable[[Node], Node]


class Rearranged:
    """Both moves take matrices. `choices` has an entry for each moved row, and is older than any of them."""

    def __init__(self, there: Move, back: Move, choices: Node) -> None:
        self._there, self._back, self._choices = there, back, choices
        self._moved: dict[Node, Node] = {}

    def back(self, rows: Node) -> Node:
        found = self._back(rows)
        self._moved[found] = rows
        return found

    def there(self, x: Node) -> Node:
        queue, rows, width = [x], math.prod(x.shape[:-1]), x.shape[-1]
        for node in queue:
            if node not in self._moved and self._is_row_wise(node, width):
                queue += [each for each in dict.fromkeys(node.operands) if each not in queue]
        for node in sorted(set(queue) - self._moved.keys(), key=lambda node: node.serial):
            if not self._is_row_wise(node, width):
                found = ir.refilled(node, (self._choices.size, width)) or self._there(node.reshape(rows, width))
            elif node.primitive and node.primitive is not ir.reshape:
                found = node.primitive(*map(self._moved.__getitem__, node.operands), **node.params)
            else:
                found = self._moved[node.operands[0]]
            self._moved[node] = found
        return self._moved[x]

    def _is_row_wise(self, node: Node, width: int) -> bool:
        if node.serial < self._choices.serial:  # it cannot come from moved rows
            return False
        if node.primitive is ir.reshape:
            return node.operands[0].shape[-1:] == (width,)
        return isinstance(node.primitive, ir.Elementwise)
