"""Text and JSON Lines, streamed a line at a time. Every error names the file and the line."""

from __future__ import annotations

import contextlib
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from tabane.tensors.serialization import FormatError

FilePath = str | os.PathLike[str]

_PIECE = 1 << 16  # bytes
_JSON_LINES = re.compile(r"\.(jsonl|ndjson|json)(\.gz)?$", re.IGNORECASE)
_LAST_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def decoded(raw: bytes, path: FilePath, first_line: int = 1) -> str:
    """UTF-8 bytes from a file as text, without a byte-order mark."""
    try:
        text = raw.decode()
    except UnicodeDecodeError as error:
        at, fault, remedy = error.start, f"byte {raw[error.start]:#04x}", ""
    else:
        if (at := raw.find(0)) < 0:
            return text.removeprefix("\ufeff")
        fault, remedy = "a zero byte", " without them"
    line = first_line + len(raw[: at + 1].splitlines()) - 1
    raise FormatError(f"{path} is not UTF-8 text ({fault} on line {line}); save it as UTF-8{remedy}.")


class Line(NamedTuple):
    """A line without its ending. `number` counts from 1, and `offset` and `size` locate its bytes."""

    text: str
    path: FilePath
    number: int
    offset: int
    size: int

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.number}"

    def record(self) -> dict[str, Any]:
        """The JSON object on this line."""
        try:
            record = json.loads(self.text)
            if _ESCAPED_SURROGATE.search(self.text):
                json.dumps(record, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at column {error.colno} of {self.text!r:.40}"
        except UnicodeEncodeError:
            fault = "a string has half of a surrogate pair"
        except (ValueError, RecursionError) as error:
            fault = str(error)
        else:
            if isinstance(record, dict):
                return record
            fault = f"it is {self.text.strip():.40}"
        raise FormatError(f"{self.where} is not a JSON object ({fault}); write one whole object on each line.")


class Piece(NamedTuple):
    text: str
    line: int
    is_blank_line: bool


def is_gzipped(path: FilePath) -> bool:
    return os.fspath(path).lower().endswith(".gz")


def is_json_lines(path: FilePath) -> bool:
    return bool(_JSON_LINES.search(os.fspath(path)))


@contextlib.contextmanager
def opened(path: FilePath, newline: str | None = None) -> Iterator[IO[str]]:
    """A file, decompressed if it is a `.gz`, as Latin-1. That has a character for each byte, so Python finds the line
    endings before anything is decoded."""
    opener = gzip.open if is_gzipped(path) else open
    with opener(os.path.expanduser(path), "rt", encoding="latin-1", newline=newline) as file:
        try:
            yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path} is a damaged gzip file ({error}); copy it again.") from None


def read_lines(path: FilePath) -> Iterator[Line]:
    """Every line of a UTF-8 file, blank ones too. LF, CRLF and CR end a line, and a `.gz` file is decompressed."""
    offset = 0
    with opened(path, newline="") as file:
        for number, line in enumerate(file, 1):
            raw = line.rstrip("\r\n").encode("latin-1")
            yield Line(decoded(raw, path, number), path, number, offset, len(raw))
            offset += len(line)


def read_pieces(path: FilePath) -> Iterator[Piece]:
    """As `read_lines`, but each line ends in a newline if it had an ending, and a long one comes in pieces."""
    number, unfinished, starts_line = 1, b"", True
    with opened(path) as file:
        while raw := unfinished + (more := file.readline(_PIECE)).encode("latin-1"):
            ends_line = more.endswith("\n") or len(more) < _PIECE
            cut = None if ends_line else _LAST_CHARACTER.search(raw, len(raw) - 3)
            raw, unfinished = (raw[: cut.start()], cut[0]) if cut else (raw, b"")
            text = decoded(raw, path, number)
            yield Piece(text, number, starts_line and ends_line and not text.strip())
            number, starts_line = number + ends_line, ends_line


def read_records(path: FilePath) -> Iterator[tuple[Line, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line. Blank lines are skipped."""
    return ((line, line.record()) for line in read_lines(path) if line.text.strip())
