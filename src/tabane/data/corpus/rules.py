"""What cleaning drops: the reasons, and the settings that tune them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

Form = Literal["NFC", "NFKC", "none"]
Level = Literal["document", "paragraph", "line"]

# In the order in which they are tried.
REASONS: dict[str, Level] = {
    "short": "document",
    "few-letters": "document",
    "other-script": "document",
    "repetitive": "document",
    "duplicate": "document",
    "near-duplicate": "document",
    "repetitive-paragraph": "paragraph",
    "duplicate-paragraph": "paragraph",
    "repetitive-line": "line",
    "duplicate-line": "line",
    "emptied": "document",  # by the four above
}
OPTIONAL = [reason for reason in REASONS if reason != "emptied"]


@dataclass(frozen=True)
class Rules:
    """The settings of cleaning. Lengths are in UTF-8 bytes and shares in characters, so nothing counts words.

    Attributes:
        normalization: the Unicode form. NFKC also folds full-width letters, ligatures and superscripts.
        min_bytes: a shorter document is `short`.
        min_letters: a document has `few-letters` if letters are a smaller share of all but its white space.
        scripts: Unicode script names, such as "Thai", or else "Japanese" or "Korean". Without any, all are kept.
        min_script: a document is in an `other-script` if a smaller share of its letters is in `scripts`.
        max_repetition: text is `repetitive` if a larger share of it repeats what came earlier in it.
        similarity: the Jaccard similarity from which a document is a `near-duplicate` of an earlier one.
        keep: the reasons to switch off.
    """

    normalization: Form = "NFC"
    min_bytes: int = 10
    min_letters: float = 0.25
    scripts: tuple[str, ...] = ()
    min_script: float = 0.5
    max_repetition: float = 0.8
    similarity: float = 0.8
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.normalization not in get_args(Form):
            raise ValueError(f"normalization must be one of {', '.join(get_args(Form))}, got {self.normalization!r}.")
        if self.min_bytes < 0:
            raise ValueError(f"min_bytes must be 0 or more, got {self.min_bytes}.")
        for name, least in {"min_letters": 0, "min_script": 0, "max_repetition": 0, "similarity": 0.5}.items():
            if not least <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from {least} to 1, got {getattr(self, name)}.")
        for name in ("scripts", "keep"):
            if isinstance(given := getattr(self, name), str):
                raise TypeError(f"{name} takes a tuple of names; write ({given!r},).")
        for reason in self.keep:
            if reason not in OPTIONAL:
                raise ValueError(f"there is no reason {reason!r} to keep; choose from {', '.join(OPTIONAL)}.")
