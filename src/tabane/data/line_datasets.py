"""Datasets with an example on each line. Only an index of the lines stays in memory."""

from __future__ import annotations

import array
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tabane.data.collation import default_collate
from tabane.data.lines import FilePath, Line, decoded, is_gzipped, read_lines
from tabane.data.parts import Parts
from tabane.ir.types import Array
from tabane.tensors.serialization import FormatError


class TextLines:
    """The lines of one or more UTF-8 files, without the blank ones. A batch is a list of strings.

    Args:
        transform: makes the example from a line, in the loader's workers. Its results are collated.
    """

    def __init__(self, paths: FilePath | Iterable[FilePath], transform: Callable[[Any], Any] | None = None) -> None:
        self.paths = [Path(x).expanduser() for x in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        if not self.paths:
            raise ValueError(f"{type(self).__name__} needs at least one file, got none.")
        self.transform = transform
        self._versions = [_version(path.stat()) for path in self.paths]
        checksum = hashlib.sha256()
        self._indexes = [self._index(path, checksum.update) for path in self.paths]
        self._parts = Parts(map(len, self._indexes))
        self.digest = checksum.hexdigest()

    def __len__(self) -> int:
        return self._parts.total

    def __getitem__(self, index: int) -> Any:
        return self._examples([index])[0]

    def read_batch(self, indices: Any) -> Any:
        examples = self._examples(indices)
        return examples if self.transform is None else default_collate(examples)

    def _parse(self, line: Line) -> Any:
        return line.text

    def _check(self, line: Line) -> None:
        """Runs on every line at the start, so that a broken one does not end a run hours later."""
        self._parse(line)

    def _index(self, path: Path, note: Callable[[bytes], None]) -> Array:
        """Each line's number, offset and size."""
        if is_gzipped(path):
            raise ValueError(f"{path} is gzipped, so its lines cannot be read in any order; decompress it first.")
        index = array.array("q")
        for line in read_lines(path):
            if line.text.strip():
                self._check(line)
                index.extend((line.number, line.offset, line.size))
                note(f"{line.text}\n".encode())
        if not index:
            raise FormatError(f"{path} is empty; give a file with an example on each line.")
        return np.frombuffer(index, np.int64).reshape(-1, 3)

    def _examples(self, indices: Any) -> list[Any]:
        return list(map(self._example, self._parts.gather(indices, self._lines)))

    def _example(self, line: Line) -> Any:
        parsed = self._parse(line)
        try:
            return parsed if self.transform is None else self.transform(parsed)
        except Exception as error:
            error.add_note(f"This was {line.where}.")
            raise

    def _lines(self, file_number: int, rows: Array) -> list[Line]:
        path = self.paths[file_number]
        with path.open("rb", buffering=0) as file:
            if _version(os.fstat(file.fileno())) != self._versions[file_number]:
                raise FormatError(f"{path} has changed since its lines were indexed; make the dataset again.")
            return [
                Line(decoded(os.pread(file.fileno(), size, offset), path, number), path, number, offset, size)
                for number, offset, size in self._indexes[file_number][rows].tolist()
            ]


class JsonLines(TextLines):
    """The objects of JSON Lines files. A batch is a list of dicts, or the collated results of `transform`."""

    def _parse(self, line: Line) -> Any:
        return line.record()


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
