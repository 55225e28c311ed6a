"""Primitives with no operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from tabane.ir.node import Node, Primitive
from tabane.ir.types import Array, DType, Shape, Type, int64

# The value is kept as bytes so that 0.0 and -0.0 are different Programs, and NaN equals itself.
constant = Primitive(
    "constant",
    infer=lambda bits, type: type,
    reference=lambda bits, type: np.broadcast_to(np.frombuffer(bits, type.dtype)[0], type.shape),
)

iota = Primitive(
    "iota",
    infer=lambda size, start=0: Type((size,), int64),
    reference=lambda size, start=0: np.arange(start, start + size, dtype=int64),
)


# Small arrays of coefficients. Not for users' data: every byte is part of the Program.
table = Primitive(
    "table",
    infer=lambda bits, type: type,
    reference=lambda bits, type: np.frombuffer(bits, type.dtype).reshape(type.shape),
)


def tabulated(array: Array, dtype: DType) -> Node:
    return table(bits=array.astype(dtype).tobytes(), type=Type(array.shape, dtype))


def full(shape: Shape, value: Any, dtype: DType) -> Node:
    with np.errstate(all="ignore"):
        return constant(bits=np.asarray(value).astype(dtype).tobytes(), type=Type(shape, dtype))


def full_like(x: Node, value: Any) -> Node:
    return full(x.shape, value, x.dtype)


def literal(x: Node) -> Any:
    """The NumPy scalar that fills `x`, or None if it is not a constant."""
    return np.frombuffer(x.params["bits"], x.dtype)[0] if x.primitive is constant else None


def refilled(x: Node, shape: Shape) -> Node | None:
    """The constant `x` in another shape, or None if it is not a constant."""
    return constant(bits=x.params["bits"], type=Type(shape, x.dtype)) if x.primitive is constant else None
