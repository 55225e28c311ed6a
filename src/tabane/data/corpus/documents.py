"""The documents in a file, each as a stream of pieces, so that neither a file nor a line need fit in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from tabane.data.corpus.records import text_of
from tabane.data.lines import is_json_lines, read_pieces

Unit = Literal["auto", "file", "paragraph", "line", "record"]


def unit_of(path: Path, unit: Unit) -> Unit:
    return unit if unit != "auto" else "record" if is_json_lines(path) else "file"


def documents(path: Path, unit: Unit, field: str) -> Iterator[tuple[str, Iterable[str]]]:
    """Where each document starts, and its text. That must be read before the next document is asked for."""
    unit, pieces = unit_of(path, unit), read_pieces(path)
    if unit == "file":
        yield str(path), (piece.text for piece in pieces)
        return
    for _, group in itertools.groupby(pieces, lambda x: x.is_blank_line if unit == "paragraph" else x.line):
        if not (first := next(group)).is_blank_line:
            texts = itertools.chain([first.text], (piece.text for piece in group))
            source = f"{path}, line {first.line}"
            yield source, text_of(texts, field, path, first.line) if unit == "record" else texts
