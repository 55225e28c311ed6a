"""The cleaned text, kept on disk while a tokenizer is trained on a sample of it."""

from __future__ import annotations

import random
import struct
from collections.abc import Iterable, Iterator
from typing import IO

from tabane.data.corpus.cleaning import Section

_HEADER = struct.Struct("<I??")


class Spool:
    def __init__(self, sections: Iterable[Section], file: IO[bytes]) -> None:
        self._file, self._size = file, 0
        for text, first, last in sections:
            data = text.encode()
            file.write(_HEADER.pack(len(data), first, last) + data)
            self._size += len(data)

    def __iter__(self) -> Iterator[Section]:
        self._file.seek(0)
        while header := self._file.read(_HEADER.size):
            size, first, last = _HEADER.unpack(header)
            yield Section(self._file.read(size).decode(), first, last)

    def sample(self, size: int) -> Iterator[str]:
        """Sections from all over the text, of about `size` bytes together, and at most one section more."""
        rng, left, wanted = random.Random(0), self._size, size
        for section in self:
            length = len(section.text.encode())
            # Random, since every nth section of a bilingual corpus can be all in one language.
            if rng.random() * left < wanted:
                wanted -= length
                yield section.text
            left -= length
