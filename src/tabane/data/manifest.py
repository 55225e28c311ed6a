"""The shard format: what a manifest says, and where things lie in a shard. See docs/formats.md."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tabane.ir.types import DTYPES, DType
from tabane.tensors.serialization import FormatError

MANIFEST = "manifest.json"
OFFSET = np.dtype("<i8")

_FORMAT = "tabane-shards"
_VERSION = 1
_DTYPES = {dtype.name: dtype for dtype in DTYPES}
# These two become parts of paths, so neither can hold a separator.
_PATTERNS = {"file": r"[0-9A-Za-z][0-9A-Za-z_.-]*", "sha256": r"[0-9a-f]{64}"}


@dataclass(frozen=True)
class Shard:
    """One file. `size` and `sha256` are those of its contents once decompressed, and `stored_size` is its own."""

    file: str
    records: int
    rows: int
    size: int
    stored_size: int
    sha256: str

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _PATTERNS:
                valid = isinstance(value, str) and bool(re.fullmatch(_PATTERNS[name], value))
            else:
                valid = type(value) is int and 0 <= value < 1 << 62
            if not valid:
                raise ValueError(f"a shard's {name} cannot be {value!r:.80}")


@dataclass(frozen=True)
class Layout:
    """The type of a record. It is one row of `shape`, or if that starts with None, any number of rows of the rest."""

    dtype: DType
    shape: tuple[int | None, ...]

    def __post_init__(self) -> None:
        parts = [self.dtype[name].base for name in self.dtype.names] if self.dtype.names else [self.dtype]
        if not all(part in _DTYPES.values() for part in parts):
            raise ValueError(f"shards hold {', '.join(sorted(_DTYPES))} or named fields of those, got {self.dtype}")
        if not all(type(size) is int and size > 0 for size in self.row_shape):
            raise ValueError(f"a record's shape is positive integers, of which the first may be None; got {self.shape}")
        if self.dtype.names and self.shape:
            raise ValueError(f"named fields have their shapes in the dtype, so the shape is (), got {self.shape}")

    @property
    def is_ragged(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def row_shape(self) -> tuple[Any, ...]:
        return self.shape[self.is_ragged :]

    @property
    def row_size(self) -> int:
        return int(math.prod(self.row_shape)) * self.dtype.itemsize

    def offsets_at(self, rows: int) -> int:
        """Where the table of ragged records' first rows starts: after the rows, aligned."""
        return -(-rows * self.row_size // OFFSET.itemsize) * OFFSET.itemsize

    def size(self, records: int, rows: int) -> int:
        return self.offsets_at(rows) + (records + 1) * OFFSET.itemsize if self.is_ragged else rows * self.row_size

    def to_json(self) -> dict[str, Any]:
        fields = [[name, self.dtype[name].base.name, self.dtype[name].shape] for name in self.dtype.names or ()]
        return {"dtype": fields or self.dtype.name, "shape": self.shape}

    @classmethod
    def from_json(cls, dtype: Any, shape: Any) -> Self:
        if isinstance(dtype, str):
            return cls(_DTYPES[dtype], tuple(shape))
        return cls(np.dtype([(name, _DTYPES[part], tuple(sizes)) for name, part, sizes in dtype]), tuple(shape))


@dataclass(frozen=True)
class Manifest:
    layout: Layout
    compression: str | None
    shards: tuple[Shard, ...]
    metadata: dict[str, Any]

    def __post_init__(self) -> None:
        if self.compression not in (None, "zstd"):
            raise ValueError(f"the compression is null or 'zstd', got {self.compression!r:.40}")
        if not isinstance(self.metadata, dict):
            raise ValueError(f"the metadata is an object, got {self.metadata!r:.40}")
        for shard in self.shards:
            if (
                shard.size != self.layout.size(shard.records, shard.rows)
                or not (self.layout.is_ragged or shard.rows == shard.records)
                or not (self.compression or shard.stored_size == shard.size)
                or not shard.records
            ):
                raise ValueError(f"the sizes of {shard.file} contradict each other")

    def to_bytes(self) -> bytes:
        fields = {"format": _FORMAT, "version": _VERSION, **self.layout.to_json(), "compression": self.compression}
        fields |= {"metadata": self.metadata, "shards": list(map(dataclasses.asdict, self.shards))}
        return json.dumps(fields, indent=1, allow_nan=False).encode() + b"\n"

    @classmethod
    def from_bytes(cls, raw: bytes, where: str) -> Self:
        try:
            fields = json.loads(raw)
            if not isinstance(fields, dict) or fields.pop("format", None) != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}")
            if (version := fields.pop("version")) == _VERSION:
                layout = Layout.from_json(fields.pop("dtype"), fields.pop("shape"))
                shards = tuple(Shard(**shard) for shard in fields.pop("shards"))
                return cls(layout, shards=shards, **fields)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            fault = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise FormatError(f"{where} is not a valid manifest of shards: {fault}.") from None
        raise FormatError(f"{where} has version {version!r}, and this Tabane reads {_VERSION}; upgrade Tabane.")
