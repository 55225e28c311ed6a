"""Cleaning documents one after another, from large units to small."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tabane.data.corpus.duplicates import Copies, NearCopies
from tabane.data.corpus.quality import Scripts, letter_share, repetition
from tabane.data.corpus.report import Report
from tabane.data.corpus.rules import REASONS, Level, Rules
from tabane.data.corpus.sections import sections

# Shorter texts recur for good reasons: a speaker's name, a heading, a refrain, an idiom in code.
_LONG = 200  # bytes, for a paragraph's copy, a near copy, and repetition inside a paragraph or a line
_LONG_LINE = 60  # bytes
_LINE_COPIES = 5

_PARAGRAPH = re.compile(r"(?<=\n\n)(?=[^\n])")


class Section(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool


class Cleaner:
    """Remembers what it has kept, so the first copy of a text is the one that stays."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.report = rules, Report()
        scripts = Scripts(rules.scripts)
        documents, near, paragraphs, self._lines = Copies(), NearCopies(rules.similarity), Copies(), Copies()

        def is_repetitive(text: str) -> bool:
            return repetition(text) > rules.max_repetition

        tests: dict[str, Callable[[str], bool]] = {
            "few-letters": lambda text: letter_share(text) < rules.min_letters,
            "other-script": lambda text: bool(rules.scripts) and scripts.share(text) < rules.min_script,
            "repetitive": is_repetitive,
            "duplicate": lambda text: documents.add(text) > 0,
            "near-duplicate": lambda text: _bytes(text) >= _LONG and near.add(text),
            "repetitive-paragraph": lambda text: _bytes(text) >= _LONG and is_repetitive(text),
            "duplicate-paragraph": lambda text: _bytes(text) >= _LONG and paragraphs.add(text) > 0,
            "repetitive-line": lambda text: _bytes(text) >= _LONG and is_repetitive(text),
            "duplicate-line": self._is_boilerplate,
        }
        self._tests = {
            level: {
                reason: test for reason, test in tests.items() if REASONS[reason] == level and reason not in rules.keep
            }
            for level in REASONS.values()
        }

    def clean(self, pieces: Iterable[str], source: str) -> Iterator[Section]:
        """What is left of one document, which arrives in pieces. `source` stands for it in the report."""
        self.report.read.documents += 1
        held, first = None, True
        for text in self._unless_short(self._normalized(pieces), source):
            if text := self._filtered(text, source):
                if held is not None:
                    yield self._keep(held, first, False)
                    first = False
                held = text
        if held is not None:
            yield self._keep(held, first, True)

    def _normalized(self, pieces: Iterable[str]) -> Iterator[str]:
        def counted() -> Iterator[str]:
            for piece in pieces:
                self.report.read.bytes += (size := _bytes(piece))
                self.report.normalized += size
                yield piece

        for text in sections(counted(), self.rules.normalization):
            self.report.read.sections += 1
            self.report.normalized -= _bytes(text)
            yield text

    def _unless_short(self, texts: Iterator[str], source: str) -> Iterator[str]:
        least = 0 if "short" in self.rules.keep else self.rules.min_bytes
        start, size = [], 0
        for text in texts:
            start.append(text)
            if (size := size + _bytes(text)) >= least:
                return itertools.chain(start, texts)
        for text in start:
            self.report.dropped["short"].add(text, source)
        return iter(())

    def _filtered(self, text: str, source: str) -> str:
        if not self._passes("document", text, source):
            return ""
        left = []
        for paragraph in _PARAGRAPH.split(text):
            if self._passes("paragraph", paragraph, source):
                left += [x for x in paragraph.splitlines(keepends=True) if self._passes("line", x, source)]
        if (text := "".join(left)).strip():
            return text
        self.report.dropped["emptied"].add(text, source)
        return ""

    def _passes(self, level: Level, text: str, source: str) -> bool:
        bare = text.strip()
        for reason, test in self._tests[level].items():
            if test(bare):
                self.report.dropped[reason].add(text, source)
                return False
        return True

    def _is_boilerplate(self, line: str) -> bool:
        """A ruler or a table's border may recur any number of times."""
        return _bytes(line) >= _LONG_LINE and self._lines.add(line) >= _LINE_COPIES and letter_share(line) >= 0.5

    def _keep(self, text: str, first: bool, last: bool) -> Section:
        trimmed = text.lstrip("\n") if first else text
        trimmed = trimmed.rstrip() if last else trimmed
        self.report.normalized += _bytes(text) - _bytes(trimmed)
        self.report.kept.documents += first
        self.report.kept.sections += 1
        self.report.kept.bytes += _bytes(trimmed)
        return Section(trimmed, first, last)


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
