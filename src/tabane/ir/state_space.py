"""Mamba's selective scan (Gu and Dao, 2023) and its gradient: primitives, so that no kernel holds every state.

    state[t] = exp(steps[t] * rates) * state[t - 1] + inputs[t] * writes[t][:, None]
    y[t] = reads[t] @ state[t]

With equal leading axes: `inputs`, `steps` and `y` are (..., length, channels); `writes` and `reads` are
(..., length, size); `rates` and a state are (..., size, channels). The results are `y` and the last state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tabane.ir.interpreter import interpreted
from tabane.ir.movement import all_batched, concat, flipped, replaced, slice
from tabane.ir.node import Node, Primitive
from tabane.ir.reduction import reduce_sum, solved_recurrence
from tabane.ir.sources import full_like
from tabane.ir.transcendental import exp

# The expansions work on (..., length, size, channels), of which each operand lacks one axis.
_LENGTH, _SIZE, _CHANNELS = -3, -2, -1


def _spread(x: Node, missing: int) -> Node:
    at = x.ndim + 1 + missing
    return x.reshape(*x.shape[:at], 1, *x.shape[at:])


def _total(x: Node, axis: int) -> Node:
    return reduce_sum(x, axes=(x.ndim + axis,)).reshape(*replaced(x.shape, x.ndim + axis))


def _times(x: Node, start: int, count: int) -> Node:
    return slice(x, axis=x.ndim + _LENGTH, start=start, count=count, step=1)


def _recurrence(first: Node, factors: Node, terms: Node) -> Node:
    """`first`, followed by each `factors[t] * previous + terms[t]`."""
    axis, first = terms.ndim + _LENGTH, _spread(first, _LENGTH)
    return solved_recurrence(concat(full_like(first, 0), factors, axis=axis), concat(first, terms, axis=axis), axis)


def _states(inputs: Node, steps: Node, rates: Node, writes: Node, first: Node) -> tuple[Node, Node]:
    decays = exp(_spread(steps, _SIZE) * _spread(rates, _LENGTH))
    return decays, _recurrence(first, decays, _spread(inputs, _SIZE) * _spread(writes, _CHANNELS))


def _expansion(inputs: Node, steps: Node, rates: Node, writes: Node, reads: Node, first: Node) -> list[Node]:
    (_, states), length = _states(inputs, steps, rates, writes, first), inputs.shape[-2]
    y = _total(_times(states, 1, length) * _spread(reads, _CHANNELS), _SIZE)
    return [y, _times(states, length, 1).reshape(*first.shape)]


def _gradient_expansion(
    inputs: Node, steps: Node, rates: Node, writes: Node, reads: Node, first: Node, to_y: Node, to_last: Node
) -> list[Node]:
    (decays, states), length, axis = _states(inputs, steps, rates, writes, first), inputs.shape[-2], inputs.ndim - 2
    direct = _spread(to_y, _SIZE) * _spread(reads, _CHANNELS)
    from_later = flipped(_recurrence(to_last, flipped(decays, axis), flipped(decays * direct, axis)), axis)
    to_states = direct + _times(from_later, 1, length)
    to_exponents = to_states * decays * _times(states, 0, length)
    return [
        _total(to_states * _spread(writes, _CHANNELS), _SIZE),
        _total(to_exponents * _spread(rates, _LENGTH), _SIZE),
        _total(to_exponents * _spread(steps, _SIZE), _LENGTH),
        _total(to_states * _spread(inputs, _SIZE), _CHANNELS),
        _total(_times(states, 1, length) * _spread(to_y, _SIZE), _CHANNELS),
        _times(from_later, 0, 1).reshape(*first.shape),
    ]


def _gradient(g: Sequence[Node | None], y: Sequence[Node], *operands: Node) -> Any:
    return selective_scan_gradient(*operands, *(seed or full_like(x, 0) for seed, x in zip(g, y))).results


selective_scan: Primitive = Primitive(
    "selective_scan",
    infer=lambda inputs, steps, rates, writes, reads, first: [inputs, first],
    reference=lambda *arrays: interpreted(_expansion, arrays),
    gradient=_gradient,
    batch=lambda size, batched, *operands: selective_scan(*all_batched(size, batched, operands)).results,
    heavy=True,
)

selective_scan_gradient: Primitive = Primitive(
    "selective_scan_gradient",
    infer=lambda *types: list(types[:-2]),
    reference=lambda *arrays: interpreted(_gradient_expansion, arrays),
    batch=lambda size, batched, *operands: selective_scan_gradient(*all_batched(size, batched, operands)).results,
    expansion=_gradient_expansion,
    heavy=True,
)
