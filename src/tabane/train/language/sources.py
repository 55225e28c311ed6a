"""Tells what kind of texts some files, a folder or a URL hold."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabane.data import Corpus, read_records, read_text
from tabane.data.lines import FilePath, is_json_lines
from tabane.data.manifest import MANIFEST
from tabane.tensors.serialization import FormatError
from tabane.train.language.prepared import PreparedTexts
from tabane.train.language.texts import Conversations, RunningText, Texts


def open_texts(*sources: FilePath, cache: FilePath | None = None) -> Texts:
    """Files of text or JSON Lines, or one prepared corpus. With no source, it is Python's documentation.

    Args:
        cache: a folder on local disk, where a prepared corpus is staged.
    """
    names = [os.fspath(source) for source in sources]
    paths = [Path(name).expanduser() for name in names]
    if prepared := [name for name, path in zip(names, paths) if "://" in name or path.is_dir()]:
        if "://" not in prepared[0] and not Path(prepared[0], MANIFEST).expanduser().exists():
            raise IsADirectoryError(f"{prepared[0]} is a folder that `tabane prepare` did not write; name its files.")
        if len(names) > 1:
            raise ValueError(f"{prepared[0]} is a prepared corpus, which is used alone; prepare all the text together.")
        return PreparedTexts(prepared[0], cache)
    if cache is not None:
        raise ValueError("a cache is for staging a prepared corpus, and none is given; leave it out.")
    if not any(map(is_json_lines, paths)):
        return RunningText(Corpus.from_files(paths) if paths else Corpus.from_python_docs())
    return _records(paths)


def _records(paths: Sequence[Path]) -> Texts:
    kinds = {_is_chat(path): path for path in paths}
    if len(kinds) > 1:
        raise ValueError(f"{kinds[True]} holds conversations and {kinds[False]} text; train on one kind at a time.")
    if True in kinds:
        return Conversations(paths)
    documents = [document for path in paths for document in _documents(path) if document.strip()]
    text = "".join(document.removesuffix("\n") + "\n" for document in documents)
    return RunningText(Corpus(text, " + ".join(map(str, paths))), documents)


def _is_chat(path: Path) -> bool:
    if not is_json_lines(path):
        return False
    for _, record in read_records(path):
        return "messages" in record
    raise FormatError(f"{path} is empty; give a file with a record on each line.")


def _documents(path: Path) -> Iterator[str]:
    if not is_json_lines(path):
        yield read_text(path)
        return
    for line, record in read_records(path):
        if not isinstance(text := record.get("text"), str):
            raise FormatError(
                f'{line.where} needs a string as its "text", or "messages" in every record; got {record!r:.80}.'
            )
        yield text
