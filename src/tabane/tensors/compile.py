"""`tb.compile`: a function traced once per signature and then recorded as a single call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

import numpy as np

from tabane.ir import Program
from tabane.ir.types import FLOATS
from tabane.runtime.cache import Cache
from tabane.tensors.anomaly import is_stepped_into
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value, lock
from tabane.tensors.modes import Modes, current_modes
from tabane.tensors.numbers import TracedNumber
from tabane.tensors.operands import as_value
from tabane.tensors.recording import wrap
from tabane.tensors.shortcuts import MISS, Shortcut, shortcut_to
from tabane.tensors.trees import tree_map
from tabane.tensors.variants import Variant, is_number
from tabane.transforms.checkpoint import checkpointed

_Function = TypeVar("_Function", bound=Callable[..., Any])
_VARIANTS = 16  # traces kept for one signature, which differ in a pinned number or a guarded binding
_SHORTCUTS = 4
_HOT = 32  # calls by the general path, after which a trace gets a shortcut


def _shape_of(x: Any) -> Any:
    return x._value.kind.shape if isinstance(x, Tensor) else x.shape if type(x) is np.ndarray else None


def _flatten(items: Iterable[Any], key: list[Any], values: list[Value], numbers: list[Any]) -> None:
    """Sorts arguments into the signature, the operands, and the numbers, which may turn out to be either."""
    for x in items:
        if isinstance(x, Tensor):
            values.append(x._value)
            key.append(x._value.kind)
            continue
        cls = type(x)
        if cls is float or cls is int or cls is TracedNumber:
            numbers.append(x)
            key.append(x.__class__)
        elif x is None or cls is bool or cls is str:
            key.append(x)
        elif isinstance(x, np.ndarray):
            values.append(as_value(x, items))
            key.append(values[-1].kind)
        elif isinstance(x, tuple | list):
            key.append((cls, len(x)))
            _flatten(x, key, values, numbers)
        elif isinstance(x, dict):
            key.append((cls, *x))
            _flatten(x.values(), key, values, numbers)
        elif is_number(x):
            _flatten([float(x) if x.dtype in FLOATS else int(x)], key, values, numbers)
        elif cls is slice:
            key.append((cls, (x.start, x.stop, x.step)))
        elif cls.__weakrefoffset__ or cls.__hash__ is None:
            key.append((id(x),))  # the entry is dropped when the object dies, or else keeps it alive
        else:
            key.append((cls, x))


@overload
def compile(function: _Function, *, atomic: bool = False) -> _Function: ...
@overload
def compile(*, atomic: bool = False) -> Callable[[_Function], _Function]: ...
def compile(function: _Function | None = None, *, atomic: bool = False) -> Any:
    """Traces a pure function or method once per signature, and from then on records it as one call.

    Everything is compiled and fused with or without this; it saves the Python time of recording each operator.
    Tensors, arrays and numbers among the arguments (also inside tuples, lists and dicts) are operands. A number turns
    static only if the function branches on it or uses it as a size. Parameters, buffers, `assign` and random draws
    stay live. The function is traced again when a Module attribute that it read, or a global or closure variable
    that its own code names, is rebound. Reading a tensor's value inside it raises.

    With `atomic`, each call runs at once and may overwrite the Variables that it assigns in place. If it fails, or
    is interrupted, either all of them have changed or none has. Optimizers are written this way.
    """
    return functools.partial(compile, atomic=atomic) if function is None else compiled(function, atomic)


def checkpoint(function: _Function) -> _Function:
    """Saves memory: the backward pass computes the function's inner values again, instead of keeping them.

    Results and gradients are the same. Random draws repeat, and buffers are updated once. The function is traced as by
    `tb.compile`, so make the checkpoint once and call it many times.
    """
    return compiled(function, transform=checkpointed)


def compiled(
    function: _Function, atomic: bool = False, transform: Callable[[Program], Program] | None = None
) -> _Function:
    """`compile`, with each trace's Program replaced by an equivalent one."""
    traces: Cache[tuple[Any, ...], list[Variant]] = Cache(256)

    # By the shape of the argument at `telling`, once calls have been seen to differ in it.
    shortcuts: Cache[Any, list[Shortcut]] = Cache(256)
    telling: int | None = None

    def forget(key: tuple[Any, ...]) -> None:
        traces.pop(key, None)
        shortcuts.clear()

    def trace_anew(
        key: tuple[Any, ...], arguments: Any, values: list[Value], numbers: list[Any], modes: Modes
    ) -> Variant:
        variant = Variant(function, arguments, values, numbers, modes, atomic, transform)
        variant.holds(numbers)  # numbers that belong to an enclosing trace learn what was pinned
        variant.objects = [
            weakref.ref(x, lambda _: forget(key)) if type(x).__weakrefoffset__ else x for x in variant.objects
        ]
        traces.put(key, [variant, *traces.get(key, ())][:_VARIANTS])
        return variant

    def offer(shortcut: Shortcut, shape: Any, args: tuple[Any, ...]) -> None:
        nonlocal telling
        others = [other for other in shortcuts.get(shape, ()) if other is not shortcut]
        if others and telling is None:
            telling = next((i for i, x in enumerate(args) if isinstance(x, Tensor | np.ndarray)), None)
        shortcuts.put(shape, [shortcut, *others[: _SHORTCUTS - 1]])

    def call(*args: Any, **kwargs: Any) -> Any:
        modes = current_modes()
        shape = None if telling is None or len(args) <= telling else _shape_of(args[telling])
        for shortcut in shortcuts.get(shape, ()):
            if (result := shortcut(args, kwargs, modes)) is not MISS:
                return result
        parts: list[Any] = [modes]
        values: list[Value] = []
        numbers: list[Any] = []
        _flatten(args, parts, values, numbers)
        if kwargs:
            parts.append((dict, None, *kwargs))
            _flatten(kwargs.values(), parts, values, numbers)
        key = tuple(parts)
        for variant in traces.get(key, ()):
            if variant.holds(numbers):
                break
        else:
            if modes.anomaly and not (atomic or modes.tracing) and is_stepped_into(function):
                args, kwargs = tree_map(lambda x: wrap(as_value(x)) if isinstance(x, np.ndarray) else x, (args, kwargs))
                return function(*args, **kwargs)
            variant = trace_anew(key, (args, kwargs), values, numbers, modes)
        variant.uses += 1
        if not variant.uses % _HOT and variant.operation and not modes.tracing:
            variant.shortcut = variant.shortcut or shortcut_to(variant, args, kwargs, values, modes)
            if variant.shortcut:
                offer(variant.shortcut, shape, args)
        return variant.call(values, numbers, modes)

    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:  # from reading the Variables to writing them, so that no other thread's update is lost
            return call(*args, **kwargs)

    return cast(_Function, functools.update_wrapper(locked if atomic else call, function, updated=()))
