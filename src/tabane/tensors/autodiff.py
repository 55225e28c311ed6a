"""Functional differentiation: `vjp`, `grad` and `jvp`. They share `backward()`'s tape, so all of them compose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tabane.ir.errors import DTypeError, GradientError, ShapeError
from tabane.ir.types import FLOATS
from tabane.tensors import functions
from tabane.tensors.backward import released_error, seed_for
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Call, Value, live_outputs, lock, serials
from tabane.tensors.modes import current_modes, enable_grad
from tabane.tensors.operations import nobody
from tabane.tensors.recording import converted, wrap
from tabane.tensors.tape import history, propagate
from tabane.tensors.trees import leaves, leaves_like, refill, tree_map


def _watch(x: Any, grad: bool) -> Value:
    """A new tracked Value equal to `x`, so that only uses inside the function count toward its gradient."""
    value = functions.asarray(x)._value
    if value.kind.dtype not in FLOATS:
        raise DTypeError(f"only floats can be differentiated, got an argument of {value.kind.dtype}.")
    watched = converted(value, value.kind.but(tracked=True), grad)
    if not (grad and value.kind.tracked):
        watched.owner = nobody
    return watched


def _leading_to(calls: Sequence[Call], watched: Sequence[Value]) -> tuple[list[Call], list[int]]:
    """The calls that depend on `watched`, and for each the mask of those of its operands that do."""
    active, found, masks = set(watched), [], []
    for call in calls:
        if mask := call.operation.wanted & sum(1 << i for i, x in enumerate(call.operands) if x in active):
            found.append(call)
            masks.append(mask)
            active.update(live_outputs([call]))
    return found, masks


def _was_released(x: Value, start: int) -> bool:
    """For a value at which the tape since `start` begins. With neither a call nor data, it is a trace's argument."""
    return x.owner is None and (x.call.serial > start if x.call else x.data is not None)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)` and its pullback, from cotangents of the result to a tuple of those of `primals`.

    With `has_aux`, the function returns `(result, aux)` and this returns `(result, pullback, aux)`.
    """
    grad = current_modes().grad
    watched = [_watch(x, grad) for x in leaves(primals)]
    start = next(serials)
    with enable_grad():
        result = function(*refill(primals, map(wrap, watched)))
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux=True the function must return (result, aux), got {type(result).__name__}.")
    result, aux = result if has_aux else (result, None)
    roots = [functions.asarray(x)._value for x in leaves(result)]

    def escapes(values: Sequence[Value]) -> bool:
        """Whether some outer gradient flows through `values`. If none does, they must not drag a tape along."""
        return grad and any(x.owner is not nobody or x not in watched for x in history(values, start)[1])

    def handed_back(x: Any) -> Any:
        return x.detach() if isinstance(x, Tensor) and x.requires_grad and not escapes([x._value]) else x

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = leaves_like(result, cotangent, "the cotangent")
        taping = current_modes().grad
        taped = taping and (escapes(roots) or any(isinstance(x, Tensor) and x.requires_grad for x in given))
        cotangents: dict[Value, Value] = {}
        for root, each in zip(roots, given):
            if root.kind.tracked and each is not None:
                seed = seed_for(root, None if each is _ONES else each, taped)
                cotangents[root] = (wrap(cotangents[root]) + wrap(seed))._value if root in cotangents else seed
        with lock:
            calls, starts = history(list(cotangents), start)
            if any(x not in watched and _was_released(x, start) for x in starts):
                raise released_error()
            calls, masks = _leading_to(calls, watched)
            propagate(calls, cotangents, masks, taped)
        found = [wrap(cotangents[x]) if x in cotangents else functions.zeros_like(wrap(x)) for x in watched]
        gradients: tuple[Any, ...] = refill(primals, found)
        return gradients

    outputs = refill(result, [handed_back(wrap(root)) for root in roots])
    return (outputs, pullback, tree_map(handed_back, aux)) if has_aux else (outputs, pullback)


_ONES = object()


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `function`'s scalar result and its gradient by the arguments at `argnums`."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= at < len(args) for at in positions):
            raise TypeError(f"argnums={argnums} needs more positional arguments than the {len(args)} given.")
        if len({at % len(args) for at in positions}) < len(positions):
            raise ValueError(f"argnums={argnums} names one of the {len(args)} arguments twice.")

        def of_chosen(*chosen: Any) -> Any:
            merged = list(args)
            for at, x in zip(positions, chosen):
                merged[at] = x
            return function(*merged, **kwargs)

        value, pullback, *aux = vjp(of_chosen, *(args[at] for at in positions), has_aux=has_aux)
        if not isinstance(value, Tensor) or value.shape:
            found = f"shape {value.shape}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ShapeError(f"grad needs a function that returns a scalar, got {found}; reduce it, or use tb.vjp.")
        if value.batch_size is not None:
            raise ShapeError(f"grad needs one scalar, got a hidden batch of {value.batch_size}; use batch_mean().")
        if value.dtype not in FLOATS:
            raise GradientError(f"grad needs a function that returns a float, got {value.dtype}.")
        gradients = pullback(_ONES)
        return (value, *aux) if has_aux else value, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of a scalar function, as a function. With `has_aux`, it returns `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)` and its derivative in the direction of `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp needs a tuple of primals and a tuple of tangents, one for each argument.")
    primals = tuple(primals)
    given = leaves_like(primals, tangents, "the tangents")
    result, pullback = vjp(function, *primals)
    outputs = leaves(result)
    floats = [x.dtype in FLOATS for x in outputs]

    # A pullback is linear, so its own pullback is the forward derivative: no second set of rules is needed.
    def linear(cotangents: list[Tensor]) -> list[Tensor]:
        each = iter(cotangents)
        return leaves(pullback(refill(result, [next(each) if is_float else None for is_float in floats])))

    _, transposed = vjp(linear, [functions.zeros_like(x) for x, is_float in zip(outputs, floats) if is_float])
    found = iter(transposed(given)[0])
    derivatives = [next(found) if is_float else functions.zeros_like(x) for x, is_float in zip(outputs, floats)]
    if current_modes().grad and not any(x.requires_grad for x in (*outputs, *given) if isinstance(x, Tensor)):
        derivatives = [x.detach() for x in derivatives]
    return result, refill(result, derivatives)
