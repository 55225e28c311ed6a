"""Dtypes, and the type of a value: its shape and dtype."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]
Array = npt.NDArray[Any]
Shape = tuple[int, ...]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

HALVES = frozenset({bfloat16, float16})
FLOATS = HALVES | {float32, float64}
INTEGERS = frozenset({int8, int16, int32, int64, uint8, uint16, uint32, uint64})
DTYPES = FLOATS | INTEGERS | {bool_}


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in: 16-bit floats are only a storage format."""
    return float32 if dtype in HALVES else dtype


class Type(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"
