"""Writing records as shards."""

from __future__ import annotations

import array
import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tabane.data.arguments import at_least
from tabane.data.extras import from_extra
from tabane.data.lines import FilePath
from tabane.data.manifest import MANIFEST, Layout, Manifest, Shard
from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, Array, DType
from tabane.tensors.serialization import FormatError, replacing


class ShardWriter:
    """Streams records into a folder that `Shards` reads. Until `close`, the folder's earlier contents stand.

    As a context manager, it closes if the block succeeds, and otherwise discards what it wrote.

    Args:
        dtype: of every record. With a structured dtype, a record is a tuple or a dict of its fields.
        shape: of every record, where a first size of None may vary. The default is `(None,)`, or `()` with fields.
        shard_size: a shard ends with the record that brings it to this many bytes.
        compress: with Zstandard, which needs the `staging` extra.
        metadata: anything that JSON can hold. The attribute of this name may be changed until `close`.
        overwrite: whether to replace shards that the folder already has.
    """

    def __init__(
        self,
        folder: FilePath,
        dtype: Any,
        shape: Sequence[int | None] | None = None,
        *,
        shard_size: int = 64 << 20,
        compress: bool = False,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        dtype = np.dtype(dtype)
        if dtype.names:
            dtype = np.dtype([(name, dtype[name]) for name in dtype.names])  # without padding
        self._layout = Layout(dtype, tuple(shape) if shape is not None else () if dtype.names else (None,))
        self._shard_size = at_least(1, "shard_size", shard_size)
        self._compressor = from_extra("zstandard", "staging").ZstdCompressor() if compress else None
        self.folder = Path(folder).expanduser()
        self.metadata = dict(metadata or {})
        self._shards: list[Shard] = []
        self._manifest().to_bytes()  # metadata that JSON cannot hold is refused before any work
        if (self.folder / MANIFEST).exists() and not overwrite:
            raise FileExistsError(f"{self.folder} already holds shards; use another folder, or overwrite=True.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._drafts = tempfile.TemporaryDirectory(".draft", ".shards.", self.folder)
        self._draft: _Draft | None = None
        self._is_open = True

    def add(self, record: Any) -> None:
        """Appends a record. One that does not fit the dtype and shape is refused, and the writer stays usable."""
        if not self._is_open:
            raise ValueError(f"the writer of {self.folder} is closed.")
        rows = _as_rows(record, self._layout)
        with self._discarding_on_error():
            self._draft = self._draft or _Draft(Path(self._drafts.name), self._layout, self._compressor)
            self._draft.add(rows)
            if self._draft.size >= self._shard_size:
                self._finish_shard()

    def close(self) -> None:
        """Publishes the shards, by renaming the manifest into place."""
        if not self._is_open:
            return
        with self._discarding_on_error():
            self._finish_shard()
            outdated = _listed_files(self.folder / MANIFEST) - {shard.file for shard in self._shards}
            with replacing(self.folder / MANIFEST) as draft:
                draft.write_bytes(self._manifest().to_bytes())
                for shard in self._shards:
                    Path(self._drafts.name, shard.file).replace(self.folder / shard.file)
        self._clean_up()
        for name in outdated:
            (self.folder / name).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        self._clean_up()

    def _manifest(self) -> Manifest:
        return Manifest(self._layout, "zstd" if self._compressor else None, tuple(self._shards), self.metadata)

    def _finish_shard(self) -> None:
        if self._draft:
            self._shards.append(self._draft.finish(len(self._shards)))
            self._draft = None

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._clean_up()
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = str(self.folder)
            raise

    def _clean_up(self) -> None:
        self._is_open = False
        if self._draft:
            with contextlib.suppress(OSError):  # on a full disk, closing fails as writing did
                self._draft.file.close()
        self._drafts.cleanup()


class _Draft:
    """The shard being written."""

    def __init__(self, folder: Path, layout: Layout, compressor: Any) -> None:
        self._path, self._layout = folder / "unfinished", layout
        self._compressing = compressor and compressor.compressobj()
        self._checksum = hashlib.sha256()
        self._offsets = array.array("q", [0])
        self.file = self._path.open("wb")

    @property
    def size(self) -> int:
        return self._layout.size(len(self._offsets) - 1, self._offsets[-1])

    def add(self, rows: Array) -> None:
        self._write(rows.tobytes())
        self._offsets.append(self._offsets[-1] + len(rows))

    def finish(self, number: int) -> Shard:
        records, rows = len(self._offsets) - 1, self._offsets[-1]
        if self._layout.is_ragged:
            self._write(bytes(self._layout.offsets_at(rows) - rows * self._layout.row_size) + self._offsets.tobytes())
        with self.file:
            if self._compressing:
                self.file.write(self._compressing.flush())
            self.file.flush()
            os.fsync(self.file.fileno())
        sha256 = self._checksum.hexdigest()
        # Named by its contents, so that it never takes the place of a different shard that a manifest lists.
        name = f"{number:05}-{sha256[:16]}.shard{'.zst' if self._compressing else ''}"
        stored = self._path.replace(self._path.with_name(name))
        return Shard(name, records, rows, self.size, stored.stat().st_size, sha256)

    def _write(self, contents: bytes) -> None:
        self._checksum.update(contents)
        self.file.write(self._compressing.compress(contents) if self._compressing else contents)


def _listed_files(manifest: Path) -> set[str]:
    try:
        return {shard.file for shard in Manifest.from_bytes(manifest.read_bytes(), str(manifest)).shards} - {MANIFEST}
    except (FileNotFoundError, FormatError):
        return set()


def _as_rows(record: Any, layout: Layout) -> Array:
    if not (names := layout.dtype.names):
        values = _converted(record, layout.dtype, layout.shape, "a record")
        return values if layout.is_ragged else values[None]
    if isinstance(record, tuple) and len(record) == len(names):
        record = dict(zip(names, record))
    if not isinstance(record, Mapping) or record.keys() != set(names):
        raise ValueError(f"a record is a tuple or a dict of {', '.join(names)}, got {record!r:.80}.")
    row = np.empty(1, layout.dtype)
    for name in names:
        row[name] = _converted(record[name], layout.dtype[name].base, layout.dtype[name].shape, f"the field {name!r}")
    return row


def _converted(value: Any, dtype: DType, shape: tuple[int | None, ...], what: str) -> Array:
    given = np.asarray(value)
    if given.ndim != len(shape) or any(size not in (None, actual) for size, actual in zip(shape, given.shape)):
        raise ShapeError(f"{what} of these shards has the shape {shape}, got {given.shape}.")
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf" and given.dtype not in FLOATS:
        raise DTypeError(f"{what} of these shards holds numbers, got {given.dtype}.")
    with np.errstate(all="ignore"):
        values = given.astype(dtype)
    lost = np.isfinite(given) & ~np.isfinite(values) if dtype in FLOATS else values != given
    if lost.any():
        raise DTypeError(f"{what} has {given[lost][0]}, which {dtype} cannot hold; give the writer a wider dtype.")
    return values
