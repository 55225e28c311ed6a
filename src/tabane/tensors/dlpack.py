"""DLPack exchange, through NumPy. NumPy does not know bfloat16, so it sees those elements labelled as uint16."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tabane.ir.errors import DeviceError
from tabane.ir.types import Array, bfloat16, uint16
from tabane.tensors import functions
from tabane.tensors.core import Tensor

_UNSIGNED, _BFLOAT = 1, 4  # values of DLDataTypeCode
_HOST_MEMORY = (1, 3, 11, 13)  # values of DLDeviceType: the CPU, and a GPU's pinned or managed memory
_VERSION = (1, 0)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """A DLTensor, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned. The older, unversioned capsule starts with its DLTensor."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("header", _Header),
    )


def _header(capsule: Any) -> _Header:
    name = _capsule_name(capsule)
    offset = {b"dltensor": 0, b"dltensor_versioned": _Versioned.header.offset}[name]
    return _Header.from_address(_capsule_pointer(capsule, name) + offset)


def export(array: Array, **options: Any) -> Any:
    if array.dtype != bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(uint16).__dlpack__(**options)
    _header(capsule).code = _BFLOAT
    return capsule


class _Exported(NamedTuple):
    """A capsule in the form that `np.from_dlpack` takes."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def from_dlpack(source: Any) -> Tensor:
    """A copy of another library's array, with its dtype kept."""
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"from_dlpack needs an array with __dlpack__, got a {type(source).__name__}; see tb.tensor.")
    if source.__dlpack_device__()[0] not in _HOST_MEMORY:
        raise DeviceError("from_dlpack needs an array in host memory; move it to the CPU first.")
    try:
        capsule = source.__dlpack__(max_version=_VERSION)
    except TypeError:  # the protocol's way to find a producer older than version 1
        capsule = source.__dlpack__()
    header = _header(capsule)
    if is_bfloat16 := (header.code, header.bits) == (_BFLOAT, 16):
        header.code = _UNSIGNED
    array = np.from_dlpack(_Exported(capsule))
    if is_bfloat16:
        array = array.view(bfloat16)
    return functions.tensor(array, array.dtype)
