"""A prepared corpus's folder: shards of tokens, their tokenizer and the report."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from tabane.data.corpus.report import Report
from tabane.data.corpus.tokenizing import PIPELINE, read_pipeline
from tabane.data.lines import FilePath
from tabane.data.manifest import MANIFEST, Manifest
from tabane.data.shards import Shards
from tabane.data.text import read_text
from tabane.tensors.serialization import FormatError

REPORT = "report.json"
KEY = "corpus"  # in the shards' metadata


class Prepared:
    """What `prepare` wrote.

    Attributes:
        shards: a record of tokens for each document, or for each section of a long one. Records are in the input's
            order, so `shards.rows(n)` is running text, with `end_id` after each document.
        folder: which `tabane.models.load_tokenizer` also reads, for generation.
    """

    def __init__(self, folder: Path, shards: Shards) -> None:
        self.folder, self.shards = folder, shards
        self.vocab_size: int = shards.metadata[KEY]["vocab_size"]
        self.end_id: int = shards.metadata[KEY]["end_id"]

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`."""
        return read_pipeline(self.folder / PIPELINE)

    @functools.cached_property
    def report(self) -> Report:
        return Report.from_json(read_text(self.folder / REPORT))


def open_prepared(folder: FilePath, cache: FilePath | None = None) -> Prepared:
    """Opens the output of `prepare`. Its shards are staged in `cache`, on local disk, which compressed ones need."""
    folder = Path(folder).expanduser()
    if not files_of(folder):
        raise FormatError(f"{folder} is not a prepared corpus; make one with: tabane prepare TEXT... --out DIR")
    return Prepared(folder, Shards(folder, cache))


def files_of(folder: Path) -> set[str]:
    """The names of the files that `prepare` wrote there, if it did."""
    if not (path := folder / MANIFEST).is_file():
        return set()
    manifest = Manifest.from_bytes(path.read_bytes(), str(path))
    if KEY not in manifest.metadata:
        return set()
    return {MANIFEST, *manifest.metadata[KEY]["files"], *(shard.file for shard in manifest.shards)}
