"""Which dtype a user's argument names, and which dtype mixed operands give."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np

from tabane.ir.errors import DTypeError
from tabane.ir.types import DTYPES, FLOATS, HALVES, INTEGERS, DType, bool_, float32, float64, int64


def as_dtype(dtype: Any) -> DType:
    try:
        found: DType = np.dtype(dtype)
        if found in DTYPES and dtype is not None:  # NumPy takes None for float64
            return found
    except (TypeError, ValueError):
        pass
    if isinstance(dtype, int):
        raise DTypeError(f"{dtype} is not a dtype; a shape is one argument, as in tb.zeros((2, 3)).")
    raise DTypeError(
        f"{dtype!r} is not a supported dtype; use float32, float64, bfloat16, float16, an integer type or bool."
    )


def float_info(dtype: DType) -> np.finfo[Any]:
    """`np.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def common_dtype(arrays: Collection[DType], numbers: Collection[DType], default_float: DType) -> DType:
    """NumPy's promotion, except that integers never widen a float. Python numbers decide only the category."""
    if floats := FLOATS.intersection(arrays):
        return float32 if floats == HALVES else max(floats, key=lambda dtype: dtype.itemsize)
    if float64 in numbers:
        return default_float
    if integers := INTEGERS.intersection(arrays):
        promoted = np.result_type(*integers)
        if promoted in FLOATS:
            raise DTypeError("no integer dtype holds both uint64 and signed integers; convert one with astype().")
        return promoted
    return int64 if int64 in numbers else bool_
