"""The documents in a file, each as a stream of pieces, so that neither a file nor a line need fit in memory."""

from __future__ import annotations

import gzip
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from tabane.data.corpus.records import text_of
from tabane.data.lines import decoded, is_gzipped
from tabane.tensors.serialization import FormatError

Unit = Literal["auto", "file", "paragraph", "line", "record"]

_PIECE = 1 << 16  # bytes
_JSON_LINES = re.compile(r"\.(jsonl|ndjson|json)(\.gz)?$", re.IGNORECASE)
_LAST_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z")


class _Piece(NamedTuple):
    text: str
    line: int
    is_blank_line: bool


def documents(path: Path, unit: Unit, field: str) -> Iterator[tuple[str, Iterable[str]]]:
    """Where each document starts, and its text. That must be read before the next document is asked for."""
    if unit == "auto":
        unit = "record" if _JSON_LINES.search(path.name) else "file"
    if unit == "file":
        yield str(path), (piece.text for piece in _pieces(path))
        return
    for _, group in itertools.groupby(_pieces(path), lambda x: x.is_blank_line if unit == "paragraph" else x.line):
        if not (first := next(group)).is_blank_line:
            texts = itertools.chain([first.text], (piece.text for piece in group))
            source = f"{path}, line {first.line}"
            yield source, text_of(texts, field, path, first.line) if unit == "record" else texts


def _pieces(path: Path) -> Iterator[_Piece]:
    """As `read_lines`, but each line keeps its newline, and a long one comes in pieces."""
    number, unfinished, starts_line = 1, b"", True
    with (gzip.open if is_gzipped(path) else open)(path, "rt", encoding="latin-1") as file:
        try:
            while raw := unfinished + (more := file.readline(_PIECE)).encode("latin-1"):
                ends_line = more.endswith("\n") or len(more) < _PIECE
                cut = None if ends_line else _LAST_CHARACTER.search(raw, len(raw) - 3)
                raw, unfinished = (raw[: cut.start()], cut[0]) if cut else (raw, b"")
                text = decoded(raw, path, number)
                yield _Piece(text, number, starts_line and ends_line and not text.strip())
                number, starts_line = number + ends_line, ends_line
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path} is a damaged gzip file (at line {number}: {error}); copy it again.") from None
