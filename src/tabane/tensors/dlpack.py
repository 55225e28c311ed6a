"""DLPack exchange, through NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tabane.ir.types import Array, bfloat16
from tabane.tensors import functions
from tabane.tensors.core import Tensor


def export(array: Array, **options: Any) -> Any:
    if array.dtype == bfloat16:
        raise BufferError("NumPy's DLPack has no bfloat16; export x.astype(tb.float32), which loses nothing.")
    return array.__dlpack__(**options)


def from_dlpack(source: Any) -> Tensor:
    """A copy of another library's array, with its dtype kept."""
    array = np.from_dlpack(source)
    return functions.tensor(array, array.dtype)
