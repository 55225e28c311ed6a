"""Recording a call. This is the hot path: a repeated call costs one dictionary look-up and a few allocations."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tabane import ir
from tabane.ir import Node, Program
from tabane.ir.errors import ShapeError
from tabane.ir.types import Type
from tabane.runtime.buffers import Buffer
from tabane.runtime.cache import Cache
from tabane.runtime.counters import counters
from tabane.tensors import anomaly, interception
from tabane.tensors.core import Tensor
from tabane.tensors.flush import BACKLOG_CALLS, backlog, evaluate, sweep
from tabane.tensors.graph import Call, Value, new_value, serials
from tabane.tensors.kinds import Kind, kind_of
from tabane.tensors.labels import name_operator
from tabane.tensors.modes import Modes, current_modes
from tabane.tensors.numbers import pinned
from tabane.tensors.operands import as_value
from tabane.tensors.operations import Operation, common_device, operation
from tabane.tensors.origins import user_line
from tabane.transforms.precision import with_precision
from tabane.transforms.vmap import vmap

_profiles = counters.timers
_interceptors = interception.in_use
_operations: Cache[tuple[Any, ...], Operation] = Cache(4096)
_new = object.__new__
_ref = weakref.ref


class NumberNode(Node):
    """The input for a Python number, which takes its dtype from the other operands."""

    __slots__ = ()


def record(operation: Operation, operands: Sequence[Value], modes: Modes, as_it_is: bool = False) -> list[Value]:
    """Checks what can be checked now, appends the call to the graph and returns its outputs.

    If `operands` is a tuple, no other call may have that very tuple: reference counts must add up.
    """
    if _interceptors and not (as_it_is or modes.tracing):
        return interception.intercepted(functools.partial(record, modes=modes, as_it_is=True))(operation, operands)
    unchecked = operation.computes_indices
    for position, low, high, check in operation.checks:
        data = operands[position].data
        if type(data) is int:
            if not low <= data < high:
                check(data)
        elif data is None:
            unchecked = True
        else:
            check(data.view(operands[position].kind.type) if type(data) is Buffer else data)
    call = Call()
    call.operation = operation
    call.operands = tuple(operands)
    call.residuals = operation.no_residuals
    call.serial = next(serials)
    call.kept = None
    outputs = []
    references: list[Callable[[], Value | None]] = []
    call.outputs = references
    for kind in operation.kinds:
        value = Value()
        value.kind = kind
        value.data = value.owner = None
        value.call = call
        outputs.append(value)
        references.append(_ref(value))
    if unchecked or _profiles:
        call.origin = user_line()
    if not modes.tracing:
        backlog.append(references)
        if modes.eager:
            if modes.anomaly:
                anomaly.check(call, outputs)
            else:
                evaluate(outputs)
        elif len(backlog) >= BACKLOG_CALLS:
            sweep(BACKLOG_CALLS)
    return outputs


def wrap(value: Value) -> Tensor:
    tensor = _new(Tensor)
    tensor._value = value
    return tensor


def _common_batch(name: str, kinds: Sequence[Kind]) -> int | None:
    sizes = list(dict.fromkeys(kind.batch for kind in kinds if kind.batch is not None))
    if len(sizes) > 1:
        raise ShapeError(
            f"{name} needs hidden batches of one size, got {sizes[0]} and {sizes[1]}; "
            "reduce one with batch_mean() or batch_sum(), or show it with unbatched()."
        )
    return sizes[0] if sizes else None


def _for_piece(program: Program, piece: int) -> Program:
    return program.rewritten(
        lambda x, operands: (
            ir.random_bits(*operands, **x.params, piece=piece) if x.primitive is ir.random_bits else None
        )
    )


def _trace(rule: Callable[..., Any], kinds: tuple[Kind, ...], statics: tuple[Any, ...], modes: Modes) -> Operation:
    name = rule.__name__.strip("_")
    device, batch = common_device(name, kinds) or modes.device, _common_batch(name, kinds)
    inputs = [(Node if kind.device else NumberNode)(None, (), {}, Type(kind.shape, kind.dtype)) for kind in kinds]
    outputs = rule(*inputs, *statics)
    program = Program.between(inputs, [outputs] if isinstance(outputs, Node) else outputs)
    if modes.precision is not None:
        program = with_precision(program, modes.precision)
    if modes.piece:
        program = _for_piece(program, modes.piece)
    results = tuple(kind_of(*x.type, device, batch) for x in program.outputs)
    if batch is not None:
        program = vmap(program, batch, tuple(kind.batch is not None for kind in kinds))
    traced = operation(program, kinds, results, modes.grad, modes.autobatch)
    name_operator(traced, name)
    return traced


def apply_many(rule: Callable[..., Any], operands: Sequence[Any], *statics: Any) -> list[Value]:
    """Records `rule(*nodes, *statics)`, which is written on Nodes for one example and traced once per signature."""
    modes = current_modes()
    parts = [rule, modes, statics]
    values = []
    for x in operands:
        value = x._value if isinstance(x, Tensor) else as_value(x, operands)
        values.append(value)
        parts.append(value.kind)
    found = _operations.get(tuple(parts))
    if found is None:
        statics, kinds = pinned(statics), tuple(value.kind for value in values)
        found = _operations.put((rule, modes, statics, *kinds), _trace(rule, kinds, statics, modes))
    return record(found, values, modes)


def apply(rule: Callable[..., Node], operands: Sequence[Any], *statics: Any) -> Tensor:
    """`apply_many` for a rule with one result."""
    tensor = _new(Tensor)
    (tensor._value,) = apply_many(rule, operands, *statics)
    return tensor


def _stored_identity(x: Node, kind: Kind) -> Node:
    return x.reshape(*kind.type.shape).astype(kind.dtype)


def apply_stored(rule: Callable[..., Node], values: list[Value], kind: Kind, grad: bool) -> Value:
    """Records `rule(*nodes, kind)` on values as they are stored, hidden batch axis and all. It may cross devices."""
    kinds = [value.kind for value in values]
    key = (rule, kind, grad, batches := current_modes().autobatch, *kinds)
    found = _operations.get(key)
    if found is None:
        inputs = [ir.placeholder(each.type) for each in kinds]
        program = Program.between(inputs, [rule(*inputs, kind)])
        found = _operations.put(key, operation(program, tuple(kinds), (kind,), grad, batches))
    return record(found, values, current_modes())[0]


def converted(value: Value, kind: Kind, grad: bool) -> Value:
    """A new Value with the same elements as `kind`. With `grad`, gradients flow back through it."""
    source = value.kind
    shareable = value.data is not None and source.device is kind.device and source.dtype == kind.dtype
    if shareable and not (grad and source.tracked) and not current_modes().tracing:
        return new_value(kind, value.data)
    return apply_stored(_stored_identity, [value], kind, grad)
