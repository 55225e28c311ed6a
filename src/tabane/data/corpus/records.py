"""The text field of a JSON Lines record. In a very long record, it is decoded as it streams by."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from tabane.data.lines import Line
from tabane.tensors.serialization import FormatError

# Inside a string, as far as the escapes are whole. A surrogate pair counts as one escape.
_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')
_LONGEST_ESCAPE = 12
_LONGEST_KEY = 1024


def text_of(pieces: Iterator[str], field: str, path: Path, number: int) -> Iterator[str]:
    """`pieces` are those of one line."""
    start = list(itertools.islice(pieces, 2))
    line = Line(start[0], path, number, 0, 0)
    record: Any
    if len(start) == 1:
        record = line._replace(text=line.text.rstrip("\n")).record()
    else:
        try:
            record = json.loads((yield from _streamed(itertools.chain(start, pieces), field)))
        except (json.JSONDecodeError, UnicodeEncodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise FormatError(
                f"{line.where} is not a JSON object of Unicode text; write one whole object on each line."
            )
    if field not in record:
        raise FormatError(f"{line.where} has no field {field!r}, only {list(record)!r:.200}; name one with --field.")
    if not isinstance(record[field], str):
        raise FormatError(f"{line.where} has {record[field]!r:.40} for {field!r}; give a string, or remove the line.")
    yield record[field]


def _streamed(pieces: Iterator[str], field: str) -> Generator[str, None, str]:
    """Yields the field's text. Returns the line with that string empty and other long ones cut short."""
    outline, depth = [], 0
    between, string, previous = "", "", ""  # what follows the last string, the open one, and the last one
    inside = is_text = False
    rest = ""
    for piece in pieces:
        text, at = rest + piece, 0
        while at < len(text):
            if inside:
                found = _CHARACTERS.match(text, at)
                assert found
                part, at = json.loads(f'"{found[0]}"'), found.end()
                part.encode()  # refuses half of a surrogate pair
                if is_text:
                    yield part
                else:
                    string = (string + part)[:_LONGEST_KEY]
                if not text.startswith('"', at):
                    if len(text) - at > _LONGEST_ESCAPE:
                        raise json.JSONDecodeError("Invalid escape", text, at)
                    break
                outline += [between, json.dumps(string)]
                between, string, previous, inside, at = "", "", string, False, at + 1
            elif (quote := text.find('"', at)) < 0:
                between, at = between + text[at:], len(text)
            else:
                between, inside, at = between + text[at:quote], True, quote + 1
                depth += sum(map(between.count, "{[")) - sum(map(between.count, "]}"))
                is_text = depth == 1 and previous == field and between.strip() == ":"
        rest = text[at:]
    return "".join([*outline, between, '"' * inside])
