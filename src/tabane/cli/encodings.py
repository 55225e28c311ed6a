"""Text and file names beyond ASCII, under any locale. Python escapes the bytes that a locale lacks as surrogates."""

from __future__ import annotations

import codecs
import io
import os
import sys


def as_text(argument: str) -> str:
    """An argument whose bytes the locale could not read is taken as UTF-8."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ValueError(f"{argument!r:.60} is neither UTF-8 nor in the locale's encoding; type it in one.") from None


def as_argument(text: str) -> str:
    """The inverse of `as_text`. The result can name a file."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode())
    return text


def let_anything_be_printed() -> None:
    """A file's name keeps its bytes, and any other character that the terminal lacks is escaped."""
    codecs.register_error(__name__, _printable)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=__name__)


def _printable(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)
