"""The modes that a call is recorded under, and the context managers that set them.

Each thread has its own, and so has each example of `tb.map`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from tabane.devices import get_device
from tabane.ir.errors import DTypeError
from tabane.ir.types import FLOATS, DType, bfloat16, float32
from tabane.runtime.device import Device
from tabane.tensors.dtypes import as_dtype

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Modes:
    """Interned, so that caches key on identity."""

    grad: bool
    eager: bool
    tracing: str | None  # the transform whose trace is being taken
    device_name: str | Device
    float_dtype: DType
    anomaly: bool  # only ever with `eager`
    autobatch: bool
    precision: DType | None  # what products round their float32 operands to
    piece: int | None  # the batch is this one among equal pieces of a larger one, for which random numbers are drawn

    @functools.cached_property
    def device(self) -> Device:
        return get_device(self.device_name)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def but(self, **changes: Any) -> Modes:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__} | changes
        return _interned(*fields.values())


_interned = functools.cache(Modes)
_initial = _interned(True, False, None, os.environ.get("TABANE_DEVICE") or "cpu", float32, False, True, None, None)
_modes = ContextVar("modes", default=_initial)
current_modes = _modes.get
# The open blocks, each with the modes before it. Threads and examples may share a `changed`, so it holds no state.
_blocks: ContextVar[tuple[tuple[changed, Modes], ...]] = ContextVar("blocks", default=())


class changed:
    """Changes some modes for a `with` block, or for every call of the function that it decorates."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        before = _modes.get()
        _blocks.set((*_blocks.get(), (self, before)))
        _modes.set(before.but(**self._changes))

    def __exit__(self, *error: object) -> None:
        blocks = _blocks.get()
        for i in reversed(range(len(blocks))):  # the last, unless a generator was suspended inside a block
            if blocks[i][0] is self:
                _modes.set(blocks[i][1])
                _blocks.set(blocks[:i] + blocks[i + 1 :])
                return

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return wrapper


def no_grad() -> changed:
    """Records no tape: results do not require gradients, and nothing is kept for a backward pass."""
    return changed(grad=False)


def enable_grad() -> changed:
    """Undoes an enclosing `no_grad`."""
    return changed(grad=True)


def eager() -> changed:
    """Computes each call at once, unfused. The values are the same; it is for debugging and timing."""
    return changed(eager=True)


def autobatch(enabled: bool = True) -> changed:
    """Turns automatic batching off, or on again, for the calls recorded inside. The results are the same."""
    return changed(autobatch=bool(enabled))


def autocast(dtype: Any = "bfloat16", *, enabled: bool = True) -> changed:
    """Mixed precision: matrix products and convolutions round their float32 operands to bfloat16.

    So do their gradients, wherever `backward()` is called. Sums, results, weights and everything else stay float32.
    `enabled=False` turns an enclosing `autocast` off.
    """
    if as_dtype(dtype) != bfloat16:
        raise DTypeError(f"autocast takes only bfloat16, got {as_dtype(dtype)}.")
    return changed(precision=bfloat16 if enabled else None)


def device(name: str | Device) -> changed:
    """Sets the device of new tensors."""
    return changed(device_name=get_device(name))


def default_dtype(dtype: Any) -> changed:
    """Sets what Python floats, float64 input and new float tensors become."""
    dtype = as_dtype(dtype)
    if dtype not in FLOATS:
        raise DTypeError(f"default_dtype needs a float dtype, got {dtype}.")
    return changed(float_dtype=dtype)
