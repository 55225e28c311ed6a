"""Context parallelism: ring attention over a split sequence, and halo exchange over a split image."""

from __future__ import annotations

import functools
import math
from typing import Any

from tabane import ir
from tabane.distributed.group import Group
from tabane.distributed.operators import shift
from tabane.distributed.partition import Partition, Placements
from tabane.distributed.placement import Split
from tabane.distributed.steps import Step
from tabane.ir import Node
from tabane.ir.softmax_attention import extras_of


def _run(x: Node, axis: int, start: int, count: int) -> Node:
    return ir.slice(x, axis=axis, start=start, count=count, step=1)


def _merged(parts: list[tuple[Node, ...]]) -> list[Node]:
    """Attention over all the keys, from the outputs and log-sum-exps over each part of them."""
    top = ir.stop_gradient(functools.reduce(ir.maximum, [log_total for _, log_total in parts]))
    top = ir.where(ir.equal(top, -math.inf), 0, top)
    shares = [ir.exp(log_total - top) for _, log_total in parts]
    total = functools.reduce(ir.add, shares)
    mixed = functools.reduce(ir.add, [out * share for (out, _), share in zip(parts, shares)])
    return [mixed / ir.where(ir.equal(total, 0), 1, total), top + ir.log(total)]


def _ring(group: Group, params: dict[str, Any], q: Node, k: Node, v: Node, *rest: Node) -> list[Node]:
    """Keys and values go round the ring (Liu et al., 2023). Of 2n chunks, rank i starts with i and 2n - 1 - i."""
    extras, axis, chunk, parts = extras_of(rest, params["given"]), k.ndim - 2, k.shape[-2] // 2, []
    for turn in range(group.size):
        k, v = (shift(x, group=group, by=1, fill=None) for x in (k, v)) if turn else (k, v)
        owner = (group.rank - turn) % group.size
        for half, number in enumerate((owner, 2 * group.size - 1 - owner)):
            start = number * chunk
            seen = extras._replace(
                first=extras.first and ir.maximum(extras.first, 0) - start,
                stop=extras.stop and ir.maximum(extras.stop, 0) - start,
                mask=extras.mask and _run(extras.mask, axis + 1, start, chunk),
            )
            keys, values = (_run(x, axis, half * chunk, chunk) for x in (k, v))
            parts.append(ir.attention(q, keys, values, *seen.given().values(), **params, offset=start).results)
    return _merged(parts)


def _attention(node: Node, group: Group) -> Step | None:
    split = Split(node.ndim - 2, 2, mirrored=True)
    if not all(split.fits(x.shape, group.size) for x in node.operands):
        return None
    return Step((split,) * len(node.operands), split, functools.partial(_ring, group, node.params))


def _with_halo(node: Node, group: Group) -> Step | None:
    """Along the first spatial axis."""
    (window, *others), ranks = node.params["windows"], group.size
    split, size = Split(node.ndim - len(others) - 2), window.size // ranks
    after = max((window.taps - 1) * window.dilation + 1 - window.before - window.stride, 0)
    if window.size != window.steps * window.stride or window.steps % ranks or max(window.before, after) > size:
        return None
    own = window._replace(size=window.before + size + after, steps=window.steps // ranks, before=0)
    passed = functools.partial(shift, group=group, fill=-math.inf if node.primitive is ir.max_pool else 0.0)

    def run(x: Node, *weights: Node) -> Node:
        assert node.primitive
        above = [passed(_run(x, split.axis, size - window.before, window.before), by=1)] if window.before else []
        below = [passed(_run(x, split.axis, 0, after), by=-1)] if after else []
        framed = ir.concat(*above, x, *below, axis=split.axis)
        return node.primitive(framed, *weights, **node.params | {"windows": (own, *others)})

    return Step((split, None)[: len(node.operands)], split, run)


def context_parallel(partition: Partition, node: Node, placements: Placements) -> Step | None:
    if node.primitive is ir.attention:
        return _attention(node, partition.group)
    return _with_halo(node, partition.group) if node.primitive in (ir.convolution, ir.max_pool) else None
