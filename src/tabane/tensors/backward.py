"""`loss.backward()`: gradients accumulated into leaves."""

from __future__ import annotations

from typing import Any

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import GradientError, ShapeError, TraceError
from tabane.ir.types import HALVES, widened
from tabane.tensors.core import Tensor
from tabane.tensors.flush import evaluate
from tabane.tensors.graph import Value, lock, set_all
from tabane.tensors.kinds import Kind, kind_of
from tabane.tensors.modes import current_modes
from tabane.tensors.operands import as_value
from tabane.tensors.recording import apply_stored, converted, wrap
from tabane.tensors.sharing import sharings_of
from tabane.tensors.tape import history, propagate, release


def _ones(root: Node, kind: Kind) -> Node:
    return ir.full_like(root, 1)


def _first(seed: Node, root: Node, kind: Kind) -> Node:
    return seed.astype(kind.dtype)


def _sum(a: Node, b: Node, kind: Kind) -> Node:
    return a.astype(kind.dtype) + b.astype(kind.dtype)


def seed_for(root: Value, cotangent: Any, grad: bool) -> Value:
    """The cotangent that a backward pass starts from; None means ones.

    It takes the root as an operand, so the root is computed with the gradients, before a Parameter is overwritten.
    """
    kind = kind_of(root.kind.shape, root.kind.dtype, root.kind.device, root.kind.batch)
    if cotangent is None:
        return apply_stored(_ones, [root], kind, False)
    given = cotangent._value if isinstance(cotangent, Tensor) else as_value(cotangent, [wrap(root)])
    if given.kind.type.shape != kind.type.shape:
        raise ShapeError(f"a cotangent needs its value's shape {kind.type.shape}, got {given.kind.type.shape}.")
    return apply_stored(_first, [given, root], kind, grad)


def backward(loss: Tensor, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    root, kind = loss._value, loss._value.kind
    if tracing := current_modes().tracing:
        raise TraceError(f"backward() cannot be used inside {tracing}; use tb.grad, or call it on the result.")
    if kind.batch is not None:
        raise ShapeError(f"backward() needs one loss, got a hidden batch of {kind.batch}; use loss.batch_mean().")
    if not kind.tracked:
        raise GradientError(
            "backward() found nothing to differentiate: this tensor depends on no Parameter or tensor that requires "
            "a gradient, or it was computed under no_grad() or from detached values."
        )
    if gradient is None and kind.shape and kind.type.size != 1:
        raise ShapeError(f"backward() needs a scalar, got shape {kind.shape}; reduce it with .mean() or .sum().")
    with lock:
        calls, starts = history([root])
        leaves, unsettled = [], []
        for value in starts:
            if value.owner is None:
                raise released_error()
            if (leaf := value.owner()) is not None and leaf._value.kind.tracked:
                leaves.append((value, leaf))
                if value.data is None:
                    unsettled.append(value)
                if leaf._grad is not None and leaf._grad._value.data is None:
                    unsettled.append(leaf._grad._value)
        if unsettled:  # the work of earlier steps runs apart from this one's, so that each step's structure recurs
            evaluate(unsettled)
        cotangents = {root: seed_for(root, gradient, create_graph)}
        sharings = sharings_of(leaf for _, leaf in leaves)
        if sharings and create_graph:
            raise GradientError(
                "backward(create_graph=True) cannot pass through the reduction over ranks; use tb.grad."
            )
        batch = propagate(calls, cotangents, None, create_graph, bool(sharings))
        totals = _totals(leaves, cotangents, create_graph)
        shared = {leaf: totals.pop(leaf) for leaf in list(totals) if leaf.sharing} if sharings else {}
        set_all(totals, "_grad", totals.values())
        if not (retain_graph or create_graph):
            batch.release() if batch else release(calls)
        del calls, starts, leaves, cotangents, batch  # or all that they hold would be stored
        for sharing in sharings:
            sharing.reduce(shared)


def _totals(leaves: list[tuple[Value, Any]], cotangents: dict[Value, Value], grad: bool) -> dict[Any, Tensor]:
    """Each leaf's gradient so far. For a leaf that ranks share, only what is new."""
    totals: dict[Any, Tensor] = {}
    for value, leaf in leaves:
        if (found := cotangents.get(value)) is not None:
            earlier = totals.get(leaf, None if leaf.sharing else leaf._grad)
            if earlier is not None or found.kind.dtype in HALVES:
                found = _accumulated(earlier, found, grad)
            totals[leaf] = wrap(found)
    return totals


def _accumulated(earlier: Tensor | None, gradient: Value, grad: bool) -> Value:
    kind = gradient.kind
    kind = kind_of(kind.shape, widened(kind.dtype), kind.device, kind.batch)
    return (
        apply_stored(_sum, [earlier._value, gradient], kind, grad)
        if earlier is not None
        else converted(gradient, kind, grad)
    )


def released_error() -> GradientError:
    return GradientError(
        "the gradient passes through a graph that an earlier backward() has released; pass retain_graph=True to that "
        "call, or detach() values that are carried from one step to the next."
    )
