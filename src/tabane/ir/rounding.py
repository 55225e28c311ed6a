"""What a product's parameter `precision` does to its operands, and the 8-bit floats.

With int8, every line of an operand that one sum runs along gets a scale of its own, which takes its largest magnitude
to 127. A device may round less than it is asked to.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from tabane.ir.elementwise import Elementwise, bitcast, copysign, elementwise, maximum, minimum
from tabane.ir.movement import all_batched
from tabane.ir.node import Node, Primitive
from tabane.ir.sources import full_like
from tabane.ir.types import Array, DType, Shape, float32, int8, int32, int64

LARGEST_BYTE = 127
LEAST_PEAK = 2.0**-100  # so that a scale's reciprocal is finite
float8_e4m3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
LARGEST_FLOAT8 = {float8_e4m3: 448.0, float8_e5m2: 57344.0}


def rounded(x: Array, precision: DType | None, scaled_together: Shape = ()) -> Array:
    if precision is None:
        return x
    if precision != int8:
        return x.astype(precision).astype(x.dtype)
    peak = np.abs(x).max(scaled_together, keepdims=True, initial=LEAST_PEAK)
    found: Array = np.rint(x * (LARGEST_BYTE / peak)) * (peak / LARGEST_BYTE)
    return found


def at_precision(params: dict[str, Any], precision: DType | None) -> dict[str, Any]:
    """A product's parameters, with this precision for it and its gradients."""
    others = {name: x for name, x in params.items() if name not in ("precision", "gradients")}
    return others if precision is None else others | {"precision": precision}


def for_gradient(params: dict[str, Any], operand: int) -> dict[str, Any]:
    """The parameters of the product that gives an operand's cotangent. `gradients` may name a precision for each."""
    return at_precision(params, params["gradients"][operand]) if "gradients" in params else params


def exchanged(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a product whose operands have changed places."""
    return params | {"gradients": params["gradients"][::-1]} if "gradients" in params else params


# A product's right operand, unchanged, followed by its quantised words and scales, which were made earlier.
with_quantised = Primitive(
    "with_quantised",
    infer=lambda x, *_: x,
    reference=lambda x, *_: x,
    gradient=lambda g, *_: [g, None, None],
    batch=lambda size, batched, *operands: all_batched(size, batched, operands)[0],
    listed=False,
)


def _rounding_to(dtype: DType, fraction_bits: int, least_normal: float) -> Elementwise:
    """Gives the nearest number of an 8-bit float, and the largest for anything beyond, in the same dtype."""
    largest = LARGEST_FLOAT8[dtype]

    def formula(x: Node) -> Node:
        size, bits, integers = minimum(abs(x), largest), np.finfo(x.dtype).nmant, int32 if x.dtype == float32 else int64
        binade = bitcast(bitcast(maximum(size, least_normal), dtype=integers) >> bits << bits, dtype=x.dtype)
        shift = binade * 2.0 ** (bits - fraction_bits)  # beside it, only the narrow float's bits are left
        return copysign(size + shift - shift, x)

    return elementwise(
        f"round_to_{dtype.name}",
        lambda x: np.clip(x, -largest, largest).astype(dtype).astype(x.dtype),
        lambda g, y, x: full_like(g, 0),
        formula=formula,
    )


ROUND_TO_FLOAT8 = {float8_e4m3: _rounding_to(float8_e4m3, 3, 2**-6), float8_e5m2: _rounding_to(float8_e5m2, 2, 2**-14)}
