"""The tokenizer that a new model takes from its texts. It travels in the checkpoint, since the texts may not."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tabane.data import Vocabulary
from tabane.models import Tokenizer


@dataclass(frozen=True)
class OwnTokenizer:
    """Characters, or the contents of a tokenizer's files by name. For a pretrained model it has neither."""

    characters: str | None = None
    files: dict[str, str] | None = None

    def build(self, name: str) -> Tokenizer | Vocabulary:
        if self.files is None:
            return Vocabulary(self.characters or "")
        with tempfile.TemporaryDirectory() as folder:
            paths = {file: Path(folder, f"{number}.json") for number, file in enumerate(self.files)}
            for file, path in paths.items():
                path.write_bytes(self.files[file].encode())
            return Tokenizer(name, paths)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state != self.state_dict():
            raise ValueError("the texts' tokenizer has changed since this run started; restore it.")
