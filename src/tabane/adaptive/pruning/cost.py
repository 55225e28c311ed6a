"""Estimating the time of inference at other widths. It uses shapes alone, so it is the same on every machine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tabane import ir
from tabane.adaptive.pruning.coupling import Axis
from tabane.adaptive.pruning.cutting import Cutter
from tabane.adaptive.pruning.groups import ChannelGroup
from tabane.compiler.convolution import LANES, costs
from tabane.ir import Node
from tabane.ir.types import Shape

_MOVE = 16  # reading or writing a vector, with the elementwise work that is fused there, in multiply-adds

Widths = Mapping[ChannelGroup, int]
_Length = tuple[int, dict[ChannelGroup, int]]  # of an axis, and how often each channel of a group occurs in it


def _vectors(shape: Shape) -> int:
    """A row takes whole vectors."""
    return math.prod(shape[:-1]) * -(-shape[-1] // LANES) if shape else 1


def _work(node: Node, operand: Shape, result: Shape) -> float:
    """In multiply-adds of vectors."""
    if node.primitive in ir.CONVOLUTIONS:
        *groups, examples = operand[: -len(node.params["windows"]) - 1]
        each = costs(math.prod(groups), examples, operand[-1], result[-1], node.params["windows"])
        products = math.prod(groups) * min(each.values())
    elif node.primitive is ir.attention:
        products = 2 * _vectors(result) * node.operands[1].shape[-2]
    else:
        products = _vectors(result) * operand[-1] if node.primitive in (ir.matmul, ir.grouped_matmul) else 0
    return products + _MOVE * (math.prod(operand) + math.prod(result)) / LANES


class Cost:
    def __init__(self, cutter: Cutter[Any], groups: Sequence[ChannelGroup]) -> None:
        firsts = np.array([group.labels[0] for group in groups], int)

        def lengths(axes: Sequence[Axis], shape: Shape) -> list[_Length]:
            hits = (np.zeros(0, int) if axis is None else axis[np.isin(axis, firsts)] for axis in axes)
            return [
                (size, {groups[firsts.tolist().index(x)]: int((own == x).sum()) for x in set(own.tolist())})
                for size, own in zip(shape, hits)
            ]

        coupling = cutter.coupling
        self._shapes = {
            node: (lengths(coupling.operands[node], node.operands[0].shape), lengths(coupling.axes[node], node.shape))
            for node in cutter.graph.inference
            if node in coupling.operands
        }
        self._nodes: dict[ChannelGroup, list[Node]] = {group: [] for group in groups}
        for node, (operand, result) in self._shapes.items():
            for group in {group for _, counts in operand + result for group in counts}:
                self._nodes[group].append(node)

    def __call__(self, widths: Widths, touching: ChannelGroup | None = None) -> float:
        """Of the whole model, or of the operators that one group runs through."""

        def shape(lengths: list[_Length]) -> Shape:
            return tuple(
                size - sum(count * (group.size - widths.get(group, group.size)) for group, count in counts.items())
                for size, counts in lengths
            )

        nodes = self._nodes[touching] if touching else self._shapes
        return math.fsum(_work(node, *map(shape, self._shapes[node])) for node in nodes)
