"""Batching that the user asks for: the hidden batch axis, and `tb.vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabane import ir
from tabane.ir import Node, Program
from tabane.ir.errors import ShapeError
from tabane.tensors import functions
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import axis_of
from tabane.tensors.graph import new_value
from tabane.tensors.kinds import Kind
from tabane.tensors.modes import current_modes
from tabane.tensors.operations import operation
from tabane.tensors.recording import converted, record, wrap
from tabane.tensors.tracing import lift, tracing
from tabane.tensors.trees import leaves, leaves_like, refill
from tabane.transforms import vmap as transform


def batched(examples: Any) -> Tensor:
    """Hides the leading axis of an array or list: the result has one example's shape, and stands for them all."""
    x = functions.asarray(examples)
    if x.batch_size is not None:
        raise ShapeError(f"batched() got a value that already has a hidden batch of {x.batch_size}.")
    if not x.shape:
        raise ShapeError("batched() needs an array with a leading axis, or a list of examples; got a scalar.")
    kind = x._value.kind.but(shape=x.shape[1:], batch=x.shape[0], tracked=False)
    return wrap(converted(x._value, kind, current_modes().grad))


def unbatched(x: Tensor, caller: str) -> Tensor:
    kind = x._value.kind
    if kind.batch is None:
        raise ShapeError(f"{caller} needs a hidden batch, got a plain tensor of shape {kind.shape}; see tb.batched().")
    return wrap(converted(x._value, kind.but(shape=kind.type.shape, batch=None, tracked=False), current_modes().grad))


def _stored_axis(kind: Kind, axis: int) -> int:
    return axis + (kind.batch is not None)


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Maps a function over an axis of its positional arguments, as in JAX.

    `in_axes` is an axis, None for an argument that is shared, or a tree of those. Keyword arguments are shared.
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = leaves(args)
        given, inputs, axes = [], [], []
        for i, axis in enumerate(leaves_like(args, in_axes, "in_axes", spread=True)):
            if axis is not None:
                if not isinstance(arguments[i], Tensor | np.ndarray):
                    found = type(arguments[i]).__name__
                    raise TypeError(f"vmap maps over tensors and arrays, got a {found}; give it None in in_axes.")
                value = functions.asarray(arguments[i])._value
                axes.append(axis_of("vmap", axis, value.kind.shape))
                given.append(value)
                inputs.append(new_value(value.kind.but(shape=ir.replaced(value.kind.shape, axes[-1]))))
                arguments[i] = wrap(inputs[-1])
        sizes = list(dict.fromkeys(value.kind.shape[axis] for value, axis in zip(given, axes)))
        if len(sizes) != 1:
            raise ShapeError(f"vmap needs mapped axes of one size, got {sizes or 'no mapped argument'}.")

        with tracing("tb.vmap") as start:
            result = function(*refill(args, arguments), **kwargs)
            outputs = [functions.asarray(x)._value for x in leaves(result)]
        if not outputs:
            return result
        body, captured = lift(inputs, outputs, start)
        body = transform.vmap(body, sizes[0], (True,) * len(inputs) + (False,) * len(captured))
        kinds, targets = [], []
        for value, axis in zip(outputs, leaves_like(result, out_axes, "out_axes", spread=True)):
            shape = value.kind.shape
            axis = axis_of("vmap", axis, (*shape, sizes[0]))
            kinds.append(value.kind.but(shape=(*shape[:axis], sizes[0], *shape[axis:]), tracked=False))
            targets.append(_stored_axis(value.kind, axis))
        operands = given + captured
        operand_kinds = tuple(value.kind for value in operands)
        program = _with_axes(body, operand_kinds, tuple(axes), tuple(targets))
        modes = current_modes()
        return refill(
            result,
            map(
                wrap,
                record(operation(program, operand_kinds, tuple(kinds), modes.grad, modes.autobatch), operands, modes),
            ),
        )

    return mapped


@ir.per_program
def _with_axes(body: Program, kinds: Sequence[Kind], sources: Sequence[int], targets: Sequence[int]) -> Program:
    def moved(*operands: Node) -> list[Node]:
        leading = [ir.moveaxis(x, _stored_axis(kind, axis), 0) for x, kind, axis in zip(operands, kinds, sources)]
        return [ir.moveaxis(x, 0, axis) for x, axis in zip(body(*leading, *operands[len(sources) :]), targets)]

    return Program.trace(moved, [kind.type for kind in kinds])
