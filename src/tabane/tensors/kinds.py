"""Kinds: everything that is known about a value without computing it."""

from __future__ import annotations

import weakref
from typing import Any

from tabane.ir.errors import ShapeError
from tabane.ir.types import DType, Shape, Type, bool_, float64, int64
from tabane.runtime.buffers import size_in_words
from tabane.runtime.cache import Cache
from tabane.runtime.device import Device

_TOO_MANY_BYTES = 1 << 60  # batching keeps a size and three flags in one signed word


class Kind:
    """Interned, so that the recording path hashes and compares one pointer for each operand.

    `shape` is one example's; `type` is what is stored, with the hidden batch axis first if there is one. Python
    numbers have no device. `tracked` is PyTorch's `requires_grad`.
    """

    __slots__ = ("__weakref__", "batch", "device", "dtype", "shape", "tracked", "type")

    def __init__(self, shape: Shape, dtype: DType, device: Device | None, batch: int | None, tracked: bool) -> None:
        self.shape, self.dtype, self.device, self.batch, self.tracked = shape, dtype, device, batch, tracked
        self.type = Type(shape if batch is None else (batch, *shape), dtype)
        if self.type.nbytes >= _TOO_MANY_BYTES:
            raise ShapeError(
                f"a {dtype} tensor of shape {self.type.shape} would take {size_in_words(self.type.nbytes)}, which no "
                "machine can hold; check the sizes, and look for an unintended broadcast."
            )

    def but(self, **changes: Any) -> Kind:
        fields = {name: getattr(self, name) for name in ("shape", "dtype", "device", "batch", "tracked")}
        return kind_of(**(fields | changes))


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Kind] = weakref.WeakValueDictionary()
_recent: Cache[tuple[Any, ...], Kind] = Cache(1024)


def kind_of(shape: Shape, dtype: DType, device: Device | None, batch: int | None = None, tracked: bool = False) -> Kind:
    key = (shape, dtype, id(device), batch, tracked)
    return _recent.get(key) or _recent.put(key, _interned.setdefault(key, Kind(shape, dtype, device, batch, tracked)))


NUMBER_KINDS: dict[type, Kind] = {
    float: kind_of((), float64, None),
    int: kind_of((), int64, None),
    bool: kind_of((), bool_, None),
}
