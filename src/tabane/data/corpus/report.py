"""What was read, what was dropped and why, and what was written."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Self

from tabane.data.corpus.rules import REASONS

_EXAMPLES = 3
_EXCERPT = 100  # characters


@dataclass
class Size:
    """A long document is judged in several sections, and any other is one section."""

    documents: int = 0
    sections: int = 0
    bytes: int = 0


@dataclass
class Dropped:
    """What went for one reason. Each example has the `source` of its document and the start of its `text`."""

    count: int = 0
    bytes: int = 0
    examples: list[dict[str, str]] = field(default_factory=list)

    def add(self, text: str, source: str) -> None:
        self.count += 1
        self.bytes += len(text.encode())
        if len(self.examples) < _EXAMPLES:
            excerpt = text.strip()[:_EXCERPT]
            if all(example["text"] != excerpt for example in self.examples):
                self.examples.append({"source": source, "text": excerpt})


@dataclass
class Report:
    """The bytes read are those `normalized` away, dropped and kept. The sections read are those dropped and kept.

    Attributes:
        normalized: the bytes that normalization took away, less any that it added.
    """

    read: Size = field(default_factory=Size)
    normalized: int = 0
    dropped: dict[str, Dropped] = field(default_factory=lambda: {reason: Dropped() for reason in REASONS})
    kept: Size = field(default_factory=Size)
    tokens: int = 0
    vocab_size: int = 0

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, ensure_ascii=False) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        dropped = {reason: Dropped(**x) for reason, x in fields["dropped"].items()}
        return cls(**fields | {"read": Size(**fields["read"]), "kept": Size(**fields["kept"]), "dropped": dropped})

    def __str__(self) -> str:
        dropped = {reason: x for reason, x in self.dropped.items() if x.count}
        lines = [f"{'':22}{'documents':>12}{'parts':>14}{'bytes':>17}{'share':>8}"]
        lines += [self._row("read", self.read.sections, None, self.read.bytes)]
        lines += [self._row("normalized away", None, None, self.normalized)]
        for reason, x in dropped.items():
            whole, parts = (x.count, None) if REASONS[reason] == "document" else (None, x.count)
            lines.append(self._row(reason, whole, parts, x.bytes))
        lines.append(self._row("kept", self.kept.sections, None, self.kept.bytes))
        if self.read.sections > self.read.documents:
            lines.append(
                f"Long documents count once for each section. Whole ones: {self.read.documents:,} read, "
                f"{self.kept.documents:,} kept."
            )
        for reason, x in dropped.items():
            lines += ["", f"{reason}:", *(f"  {_plain(e['source'])}: {e['text']!r}" for e in x.examples)]
        return "\n".join(lines)

    def _row(self, name: str, documents: int | None, parts: int | None, size: int) -> str:
        first, second = ("" if count is None else f"{count:,}" for count in (documents, parts))
        return f"{name:22}{first:>12}{second:>14}{size:>17,}{size / max(self.read.bytes, 1):>8.1%}"


def _plain(text: str) -> str:
    """With escapes for whatever a terminal would act on."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
