"""Records in memory-mapped shards, for sets larger than memory."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tabane.data.datasets import digest_of
from tabane.data.lines import FilePath
from tabane.data.manifest import MANIFEST, OFFSET, Manifest
from tabane.data.parts import Parts
from tabane.data.shard_writer import ShardWriter
from tabane.data.sources import Source
from tabane.data.staging import contents, damaged, stage
from tabane.ir.types import Array
from tabane.tensors.serialization import FormatError

__all__ = ["ShardWriter", "Shards"]

_OPEN_MAPS = 128  # each holds a file descriptor
_LARGEST_MANIFEST = 1 << 28


class Shards:
    """The records that a `ShardWriter` wrote: arrays, or tuples of arrays if the dtype has fields.

    Args:
        source: a folder, or an fsspec URL.
        cache: a folder on local disk. A shard is staged there, decompressed and checked, before it is first read.
            Without it, the shards are read where they are.
        storage_options: for fsspec.

    Attributes:
        metadata: what the writer was given.
        digest: identifies the records, wherever they are and however they are compressed.
        blocks: when staging, the number of records in each shard, so that a loader can go a few shards at a time.
    """

    def __init__(
        self, source: FilePath, cache: FilePath | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._source = Source(source, storage_options)
        self._cache = None if cache is None else Path(cache).expanduser().absolute()
        if not (self._cache or self._source.folder):
            raise ValueError(f"{source} is a URL, so its shards must be staged; give cache=, a folder on local disk.")
        self.manifest = manifest = _read_manifest(self._source)
        if manifest.compression and not self._cache:
            raise ValueError(f"{source} is compressed, so it must be staged; give cache=, a folder on local disk.")
        self.dtype, self.shape, self.metadata = manifest.layout.dtype, manifest.layout.shape, manifest.metadata
        self.digest = digest_of(manifest.layout.to_json(), [shard.sha256 for shard in manifest.shards])
        self._parts = Parts(shard.records for shard in manifest.shards)
        self.blocks = self._parts.sizes if self._cache else None
        self._mapped: Callable[[Path], Array] = functools.lru_cache(_OPEN_MAPS)(_map)
        self._paths: dict[int, Path] = {}
        self._checked: set[Path] = set()
        if not self._cache:
            for number in range(len(manifest.shards)):
                self.fetch(number)

    def __len__(self) -> int:
        return self._parts.total

    def __getitem__(self, index: int) -> Any:
        batch = self.read_batch([index])
        return tuple(field[0] for field in batch) if self.dtype.names else batch[0]

    def read_batch(self, indices: Any) -> Any:
        """A list of ragged records, and otherwise an array, or one for each field."""
        if self.manifest.layout.is_ragged:
            return self._parts.gather(indices, self._ragged_records)
        # Taken as bytes: NumPy then lets other threads run while the pages are read, whatever the dtype.
        taken = self._parts.gather(indices, lambda number, rows: self._row_bytes(number).take(rows, axis=0))
        records = self._typed(taken)
        return tuple(records[name].copy() for name in self.dtype.names) if self.dtype.names else records

    def rows(self, number: int) -> Array:
        """One shard's records end to end, as a read-only map."""
        return self._typed(self._row_bytes(number))

    def fetch(self, number: int) -> Path:
        """The local file of one shard, which is staged first if need be."""
        shard = self.manifest.shards[number]
        if self._cache:
            path = stage(self._source, shard, bool(self.manifest.compression), self._cache, self._checked)
        else:
            path = Path(self._source.folder or "", shard.file)
            if (size := path.stat().st_size) != shard.size:
                raise damaged(path, f"it has {size:,} bytes, and the manifest says {shard.size:,}")
        self._paths[number] = path
        return path

    def verify(self) -> None:
        """Reads every shard at the source, and raises at the first that does not have its checksum."""
        for shard in self.manifest.shards:
            for _ in contents(self._source, shard, bool(self.manifest.compression)):
                pass

    def _bytes(self, number: int) -> Array:
        return self._mapped(self._paths.get(number) or self.fetch(number))

    def _row_bytes(self, number: int) -> Array:
        rows, size = self.manifest.shards[number].rows, self.manifest.layout.row_size
        return self._bytes(number)[: rows * size].reshape(rows, size)

    def _typed(self, row_bytes: Array) -> Array:
        return row_bytes.view(self.dtype).reshape(len(row_bytes), *self.manifest.layout.row_shape)

    def _ragged_records(self, number: int, records: Array) -> list[Array]:
        rows = self.rows(number)
        offsets = self._bytes(number)[self.manifest.layout.offsets_at(len(rows)) :].view(OFFSET)
        starts, stops = offsets.take(records), offsets.take(records + 1)
        if ((starts < 0) | (starts > stops) | (stops > len(rows))).any():
            raise damaged(self._source.where(self.manifest.shards[number].file), "its offsets are out of order")
        return [rows[start:stop].copy() for start, stop in zip(starts.tolist(), stops.tolist())]


def _map(path: Path) -> Array:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _read_manifest(source: Source) -> Manifest:
    raw = bytearray()
    for chunk in source.chunks(MANIFEST):
        raw += chunk
        if len(raw) > _LARGEST_MANIFEST:
            raise FormatError(f"{source.where(MANIFEST)} is too large to be a manifest of shards.")
    return Manifest.from_bytes(bytes(raw), source.where(MANIFEST))
