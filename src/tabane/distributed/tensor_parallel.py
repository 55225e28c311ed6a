"""Tensor parallelism (Shoeybi et al., 2019), and its twin for a convolution's channels.

A product with a weight splits its outputs. The next such product then finds its inputs split, and sums over the ranks.
"""

from __future__ import annotations

import math

from tabane import ir
from tabane.distributed.partition import Partition, Placements, weight_behind
from tabane.distributed.placement import Split, scattered_sum
from tabane.distributed.steps import RESULT, Step, partial_step, step
from tabane.ir import Node
from tabane.transforms.precision import PRODUCTS

_MOST_FUSED = 8  # projections that share one weight
_WORTH_GATHERING = 1 << 16  # a weight so large is split even if its outputs must be gathered at once


def _takes_weight(node: Node) -> bool:
    return node.primitive in PRODUCTS and weight_behind(node.operands[1]) is not None


def _by_outputs(partition: Partition, node: Node) -> Step | None:
    candidates = (Split(node.ndim - 1, outer) for outer in range(1, _MOST_FUSED + 1))
    fitting = [split for split in candidates if split.fits(node.shape, partition.group.size)]
    spreading = (split for split in fitting if partition.spreads(node, split))
    chosen = next(spreading, fitting[0] if fitting and node.operands[1].size >= _WORTH_GATHERING else None)
    return chosen and step(node, RESULT, chosen, partition.group)


def _by_tokens(partition: Partition, node: Node, partial: Step) -> Step | None:
    """Sequence parallelism: between the products, each rank keeps only some tokens of the sum."""
    shapes = [user.shape for user in partition.users[node] if user.primitive is ir.reshape]
    for outer in (1, *(math.prod(shape[:-2]) for shape in shapes)):
        split = Split(0, outer)
        if split.fits(node.shape, partition.group.size) and partition.spreads(node, split, _takes_weight):
            return Step(partial.wanted, split, lambda *xs: scattered_sum(partial.run(*xs), split, partition.group))  # noqa: B023
    return None


def tensor_parallel(partition: Partition, node: Node, placements: Placements, sequence: bool) -> Step | None:
    if not _takes_weight(node):
        return None
    inputs, is_grouped = placements[0], node.operands[1].ndim > 2 + len(node.params.get("windows", ()))
    if inputs and inputs.axis == node.ndim - 1:
        partial = partial_step(node, 0, inputs, partition.group)
        return _by_tokens(partition, node, partial) if partial and sequence and node.ndim == 2 else None
    if is_grouped and node.primitive is not ir.grouped_matmul:  # it follows its input's groups
        return None
    return _by_outputs(partition, node)
