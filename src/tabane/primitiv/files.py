"""primitiv's file format 0.1: MessagePack values, one after another.

Its integers always take 32 bits, whereas MessagePack libraries write the shortest form, so it is coded here.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

import tabane as tb
from tabane.primitiv import config
from tabane.primitiv.layout import from_flat, shape_of
from tabane.primitiv.shape import Shape
from tabane.tensors.serialization import replacing

FilePath = str | os.PathLike[str]
_T = TypeVar("_T")
_VERSION = (0, 1)
_TYPES = {"Shape": 0x000, "Tensor": 0x100, "Parameter": 0x200, "Model": 0x300, "Optimizer": 0x400}
_ELEMENT = np.dtype("<f4")


class _Family(NamedTuple):
    """A MessagePack type whose values start with a number: the value itself, or a length."""

    name: str
    widths: dict[int, int]  # each tag, and how many bytes follow it
    compact: range = range(0)  # tags that hold the number themselves


_UINT = _Family("a 32-bit integer", {0xCE: 4})
_FLOAT = _Family("a 32-bit float", {0xCA: 4})
_STR = _Family("a string", {0xD9: 1, 0xDA: 2, 0xDB: 4}, range(0xA0, 0xC0))
_BIN = _Family("binary data", {0xC4: 1, 0xC5: 2, 0xC6: 4})
_ARRAY = _Family("an array", {0xDC: 2, 0xDD: 4}, range(0x90, 0xA0))
_MAP = _Family("a map", {0xDE: 2, 0xDF: 4}, range(0x80, 0x90))


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def _head(self, family: _Family, number: int) -> None:
        if number < len(family.compact):
            self._file.write(bytes([family.compact[number]]))
            return
        for tag, width in family.widths.items():
            if number < 1 << 8 * width:
                self._file.write(bytes([tag]) + number.to_bytes(width))
                return
        raise RuntimeError(f"primitiv's format cannot hold {family.name} of size {number}; use tb.save.")

    def uint(self, number: int) -> None:
        self._head(_UINT, number)

    def float(self, number: float) -> None:
        self._head(_FLOAT, int.from_bytes(struct.pack(">f", number)))

    def name(self, name: str) -> None:
        data = encoded(name)
        self._head(_STR, len(data))
        self._file.write(data)

    def array(self, items: list[_T] | tuple[_T, ...], write: Callable[[_T], None]) -> None:
        self._head(_ARRAY, len(items))
        for item in items:
            write(item)

    def map(self, items: Mapping[str, _T], write: Callable[[_T], None]) -> None:
        self._head(_MAP, len(items))
        for name, item in items.items():
            self.name(name)
            write(item)

    def tensor(self, x: tb.Tensor) -> None:
        shape, data = shape_of(x), np.ascontiguousarray(x, _ELEMENT)
        self.array(shape.dims(), self.uint)
        self.uint(shape.batch())
        self._head(_BIN, data.nbytes)
        self._file.write(data.data)


class Reader:
    def __init__(self, path: FilePath, data: bytes) -> None:
        self._path, self._data, self._at = os.fspath(path), memoryview(data), 0

    def refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(f"cannot load {self._path}: {reason}.")

    def _take(self, count: int) -> memoryview:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise self.refusal(f"it is truncated, with {len(self._data)} bytes of at least {self._at}")
        return self._data[start : self._at]

    def _head(self, family: _Family) -> int:
        tag = self._take(1)[0]
        if tag in family.compact:
            return family.compact.index(tag)
        if tag not in family.widths:
            raise self.refusal(
                f"it is damaged or is not a primitiv file: byte {self._at - 1} is {tag:#04x}, not the start of "
                f"{family.name}"
            )
        return int.from_bytes(self._take(family.widths[tag]))

    def uint(self) -> int:
        return self._head(_UINT)

    def float(self) -> float:
        return float(np.uint32(self._head(_FLOAT)).view(np.float32))

    def name(self) -> str:
        data = bytes(self._take(self._head(_STR)))
        try:
            return data.decode(config.get_encoding())
        except UnicodeError:
            raise self.refusal(f"the name {data!r} is not {config.get_encoding()}; see config.set_encoding") from None

    def array(self, read: Callable[[], _T]) -> list[_T]:
        return [read() for _ in range(self._head(_ARRAY))]

    def map(self, read: Callable[[], _T]) -> dict[str, _T]:
        return {self.name(): read() for _ in range(self._head(_MAP))}

    def tensor(self, device: str) -> tb.Tensor:
        """Only those of Parameters are stored, so it has no batch."""
        dims, batch, data = self.array(self.uint), self.uint(), self._take(self._head(_BIN))
        try:
            shape = Shape(dims, batch)
        except RuntimeError:
            raise self.refusal(f"it is damaged: {dims} with batch {batch} is not a shape") from None
        if len(data) != shape.size() * _ELEMENT.itemsize:
            raise self.refusal(f"it is damaged: a tensor of shape {shape} has {len(data)} bytes")
        if shape.has_batch():
            raise self.refusal(f"a Parameter needs a batch of 1, and it holds {shape}")
        return from_flat("load", shape, np.frombuffer(data, _ELEMENT), device)

    def finish(self) -> None:
        if self._at < len(self._data):
            raise self.refusal(f"it is damaged: its contents end at byte {self._at} of {len(self._data)}")


def encoded(name: str) -> bytes:
    try:
        return name.encode(config.get_encoding())
    except UnicodeError:
        raise RuntimeError(f"the name {name!r} is not {config.get_encoding()}; see config.set_encoding.") from None


@contextmanager
def writing(path: FilePath, kind: str) -> Iterator[Writer]:
    """Writes the header. The file is replaced in one step, and only if the block succeeds."""
    try:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            writer = Writer(file)
            for number in (*_VERSION, _TYPES[kind]):
                writer.uint(number)
            yield writer
    except OSError as error:
        raise RuntimeError(f"cannot save {os.fspath(path)}: {error.strerror}.") from error


@contextmanager
def reading(path: FilePath, kind: str) -> Iterator[Reader]:
    """Checks the header. The file is known to be whole only after the block, so change nothing inside it."""
    try:
        reader = Reader(path, Path(path).read_bytes())
    except OSError as error:
        raise RuntimeError(f"cannot load {os.fspath(path)}: {error.strerror}.") from error
    if (version := (reader.uint(), reader.uint())) != _VERSION:
        raise reader.refusal("its format version is {}.{}, and only {}.{} is known".format(*version, *_VERSION))
    if (code := reader.uint()) != _TYPES[kind]:
        found = next((name for name, known in _TYPES.items() if known == code), f"{code:#x}")
        raise reader.refusal(f"its type is {found}, not {kind}")
    yield reader
    reader.finish()
