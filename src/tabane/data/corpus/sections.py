"""Normalizing a document as it streams by, and cutting a long one into sections of bounded size."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from tabane.data.corpus.rules import Form
from tabane.data.corpus.shingles import shingles

SECTION = 1 << 14  # the most characters in a section
_MARGIN = SECTION // 8  # and the fewest, in a document that has several
_CONTEXT = 32  # the characters before a boundary that give it its hash

# A terminal's colour code goes as a whole. Zero-width spaces and joiners stay: Thai, Persian and emoji need them.
_CONTROLS = re.compile("\x1b\\[[0-9;]{0,32}[mK]|[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\ufeff]")
_UNFINISHED = re.compile(r"(\r|\x1b\[?[0-9;]*)?\Z")
_LINE_ENDS = re.compile("\r\n?|[\v\f\x85\u2028\u2029]")
_BLANK_LINES = re.compile("\n{4,}")
# A cut comes after the largest of these that occurs: a paragraph, a line, a word, a clause, a character with its marks.
_BOUNDARIES = [re.compile(x) for x in (r"\n\n(?!\n)", r"\n(?!\n)", r"\S(?=\s)", r"\W(?=\w)", r"(?s).(?=\w)")]


def sections(pieces: Iterable[str], form: Form) -> Iterator[str]:
    """The normalized text of a document that arrives in pieces, in one section or more.

    White space goes from the ends of lines and blank lines from both ends of the text; at most two stay in a row.
    """
    text, pending, started = "", 0, False
    for piece in pieces:
        for start in range(0, len(piece), SECTION):
            text += (part := piece[start : start + SECTION])
            if (pending := pending + len(part)) < SECTION:
                continue
            # Normalizing twice changes nothing, so the end of the text can wait for what may combine with it.
            whole = next(_UNFINISHED.finditer(text, len(text) - 40)).start()
            text, pending = _normalized(text[:whole], form) + text[whole:], 0
            text = text if started else text.lstrip("\n")
            while len(text) > SECTION + _MARGIN:
                yield text[: (cut := _cut(text))]
                text, started = text[cut:], True
    text = _normalized(text, form).rstrip()
    text = text if started else text.lstrip("\n")
    while len(text) > SECTION:
        yield text[: (cut := _cut(text))]
        text = text[cut:]
    yield text


def _normalized(text: str, form: Form) -> str:
    text = _CONTROLS.sub("", _LINE_ENDS.sub("\n", text))
    text = text if form == "none" else unicodedata.normalize(form, text)
    *lines, last = text.split("\n")
    return _BLANK_LINES.sub("\n\n\n", "\n".join([*map(str.rstrip, lines), last]))


def _cut(text: str) -> int:
    """The boundary with the least hash. So two copies of a text come to be cut alike, whatever precedes them."""
    for boundary in _BOUNDARIES:
        if ends := [found.end() for found in boundary.finditer(text, _MARGIN, SECTION - _MARGIN)]:
            hashes = shingles(text[:SECTION], _CONTEXT)[np.array(ends) - _CONTEXT]
            return ends[int(np.flatnonzero(hashes == hashes.min())[-1])]
    return SECTION - _MARGIN
