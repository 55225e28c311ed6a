"""Measures of a text's quality. Each works on characters, and none needs spaces between words."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence

import numpy as np

from tabane.data.corpus.shingles import code_points, folded, shingles
from tabane.data.extras import from_extra
from tabane.ir.types import Array

_PHRASE = 32  # characters; shorter runs, such as names and idioms, recur in any good text
_LETTER = r"[\p{L}\p{M}]"  # Thai and Indic vowels are marks
_MIXED_SCRIPTS = {"japanese": ("Han", "Hiragana", "Katakana"), "korean": ("Hangul", "Han")}


def repetition(text: str) -> float:
    """The share of the text's runs of 32 characters that occurred earlier in it."""
    if len(text := folded(text)) <= _PHRASE:
        return 0.0
    hashes = np.sort(shingles(text, _PHRASE))
    return int(np.count_nonzero(hashes[1:] == hashes[:-1])) / len(hashes)


def letter_share(text: str) -> float:
    """The share of letters, among all but white space."""
    points = code_points("".join(text.split()))
    return int(np.count_nonzero(_matching(_LETTER)[points])) / max(len(points), 1)


class Scripts:
    """Some of Unicode's scripts, by name."""

    def __init__(self, names: Sequence[str]) -> None:
        scripts = [script for name in names for script in _MIXED_SCRIPTS.get(name.lower(), (name,))]
        # A mark of no script of its own, such as a combining accent, goes with any.
        self._members = np.logical_or.reduce([_script(name) for name in ("Inherited", *scripts)])

    def share(self, text: str) -> float:
        """The share of the text's letters that are in these scripts."""
        points = code_points(text)
        letters = points[_matching(_LETTER)[points]]
        return int(np.count_nonzero(self._members[letters])) / max(len(letters), 1)


def _script(name: str) -> Array:
    regex = from_extra("regex", "prepare")
    if name.isascii() and name.isidentifier():
        with contextlib.suppress(regex.error):
            return _matching(rf"\p{{Script_Extensions={name}}}")
    raise ValueError(
        f"there is no script {name!r}; give one of Unicode's, such as Latin or Han, or Japanese or Korean."
    )


@functools.lru_cache(maxsize=8)
def _matching(characters: str) -> Array:
    """For each code point, whether it is in a class of the `regex` library's."""
    pattern = from_extra("regex", "prepare").compile(characters + "+")
    table = np.zeros(sys.maxunicode + 1, bool)
    everything = np.arange(len(table), dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for run in pattern.finditer(everything):
        table[run.start() : run.end()] = True
    return table
