"""Text files, and their characters as tokens."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from tabane.data.lines import decoded, opened
from tabane.ir.types import Array

_HELD_OUT = 10  # one part in this many, at the end, is for validation


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8 file's text, without a byte-order mark and with every line ending as a newline. It may be a `.gz`."""
    with opened(path) as file:
        text = decoded(file.read().encode("latin-1"), path)
    if not text.strip():
        raise ValueError(f"{path} is empty; give a file with text in it.")
    return text


def _composed(text: str) -> str:
    """An accented letter is one token, whether it was typed as one character or as two."""
    return unicodedata.normalize("NFC", text)


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class Vocabulary:
    """Numbers the distinct characters of a text, in Unicode order."""

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(set(characters)))

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> Array:
        text = _composed(text)
        if unknown := sorted(set(text).difference(self.characters)):
            listed = ", ".join(map(repr, unknown[:10]))
            raise ValueError(f"the vocabulary has no {listed}; use only characters that occur in the training text.")
        return np.searchsorted(_code_points(self.characters), _code_points(text)).astype(np.int32)

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.characters[token] for token in tokens)


class Corpus:
    """A text as tokens. `name` stands for it in messages, and `digest` identifies it however it was saved."""

    def __init__(self, text: str, name: str) -> None:
        text = _composed(text)
        self.name = name
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self.vocabulary = Vocabulary(text)
        self.tokens = self.vocabulary.encode(text)

    @classmethod
    def from_files(cls, paths: Sequence[str | os.PathLike[str]]) -> Self:
        """The files' texts in order, each ending with a newline."""
        text = "".join(read_text(path).removesuffix("\n") + "\n" for path in paths)
        return cls(text, " + ".join(map(str, paths)))

    @classmethod
    def from_python_docs(cls) -> Self:
        """The language reference that Python ships for `help()`."""
        from pydoc_data.topics import topics

        # Topics quote each other, and a repeated paragraph would leak into the validation text.
        paragraphs = dict.fromkeys("\n".join(topics.values()).split("\n\n"))
        return cls("\n\n".join(paragraphs), "Python's documentation")

    def split(self, context: int) -> tuple[Array, Array]:
        """The first nine tenths, for training on windows of `context` tokens, and the rest for validation."""
        needed = max(-(-(context + 1) * _HELD_OUT // (_HELD_OUT - 1)), _HELD_OUT + 1)
        if len(self.tokens) < needed:
            raise ValueError(
                f"{self.name} is too short: it has {len(self.tokens)} characters, "
                f"and a context of {context} needs at least {needed}; give more text."
            )
        cut = len(self.tokens) * (_HELD_OUT - 1) // _HELD_OUT
        return self.tokens[:cut], self.tokens[cut:]
