"""From text files to a folder of token shards."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from tabane.data.arguments import at_least
from tabane.data.corpus import tokenizing
from tabane.data.corpus.cleaning import Cleaner, Section
from tabane.data.corpus.documents import Unit, documents, unit_of
from tabane.data.corpus.output import appearing
from tabane.data.corpus.prepared import KEY, REPORT
from tabane.data.corpus.report import Report
from tabane.data.corpus.rules import Rules
from tabane.data.corpus.spool import Spool
from tabane.data.extras import from_extra
from tabane.data.lines import FilePath
from tabane.data.shards import ShardWriter
from tabane.tensors.serialization import replacing

VOCAB_SIZE = 8192
SAMPLE_BYTES = 8 << 20


def prepare(
    texts: FilePath | Iterable[FilePath],
    out: FilePath,
    rules: Rules | None = None,
    *,
    unit: Unit = "auto",
    field: str = "text",
    tokenizer: FilePath | tokenizing.LoadedTokenizer | None = None,
    end_token: str | None = None,
    vocab_size: int | None = None,
    sample_bytes: int | None = None,
    shard_size: int = 64 << 20,
    compress: bool = False,
    overwrite: bool = False,
    progress: Callable[[str], object] = lambda status: None,
) -> Report:
    """Cleans a corpus and writes its tokens to a new folder, which `open_prepared` reads. It needs the `prepare` extra.

    Args:
        texts: UTF-8 files, which may be gzipped.
        unit: what a document is. "auto" means a record in a .jsonl, .ndjson or .json file, and otherwise the file.
        field: the one that holds a record's text.
        tokenizer: a tokenizer.json, or the result of `tabane.models.load_tokenizer`. Without one, BPE is trained.
        end_token: what follows each document, if not the given tokenizer's own end token.
        vocab_size: the most tokens that a trained tokenizer has, by default 8,192.
        sample_bytes: how much of the cleaned text it is trained on, by default 8 MiB.
        shard_size: in bytes, before compression.
        compress: with Zstandard, for staging.
        overwrite: whether to replace an earlier output. A folder with anything else in it is never replaced.
        progress: is told what is being done, in a few words, again and again.
    """
    paths = _inputs(texts)
    if unit not in get_args(Unit):
        raise ValueError(f"unit must be one of {', '.join(get_args(Unit))}, got {unit!r}.")
    if field != "text" and not any(unit_of(path, unit) == "record" for path in paths):
        raise ValueError(f"the field {field!r} is one of records, and no file is read as such; give --unit record.")
    if tokenizer is not None and (vocab_size, sample_bytes) != (None, None):
        raise ValueError("a vocabulary size or a sample is for training a tokenizer, and one is given; leave it out.")
    if tokenizer is None and end_token is not None:
        raise ValueError("an end token is chosen only for a given tokenizer; leave it out, or give one.")
    vocab_size = at_least(tokenizing.FEWEST_TOKENS, "vocab_size", VOCAB_SIZE if vocab_size is None else vocab_size)
    sample_bytes = at_least(1, "sample_bytes", SAMPLE_BYTES if sample_bytes is None else sample_bytes)
    at_least(1, "shard_size", shard_size)
    for module in ("tokenizers", "zstandard") if compress else ("tokenizers",):
        from_extra(module, "prepare")  # before the work, and not after it

    cleaner = Cleaner(rules or Rules())
    report = cleaner.report
    with appearing(Path(out).expanduser(), paths, overwrite) as draft, contextlib.ExitStack() as stack:
        sections: Iterable[Section] = _cleaned(paths, unit, field, cleaner, progress)
        if tokenizer is None:
            sections = spool = Spool(sections, stack.enter_context(tempfile.TemporaryFile(dir=draft)))
            progress("training the tokenizer")
            encoder = tokenizing.train(spool.sample(sample_bytes), vocab_size, draft)
        else:
            encoder = tokenizing.adopt(tokenizer, end_token, draft)
        report.vocab_size = encoder.vocab_size
        facts = {
            "vocab_size": encoder.vocab_size,
            "end_id": encoder.end_id,
            "files": sorted([*os.listdir(draft), REPORT]),
            "rules": dataclasses.asdict(cleaner.rules),
        }
        dtype = np.uint16 if encoder.vocab_size <= 1 << 16 else np.uint32
        with ShardWriter(draft, dtype, shard_size=shard_size, compress=compress, metadata={KEY: facts}) as writer:
            for ids in encoder.encode(sections):
                writer.add(np.array(ids, dtype))
                report.tokens += len(ids)
                progress(f"{report.tokens:,} tokens written")
            with replacing(draft / REPORT) as file:
                file.write_bytes(report.to_json().encode(errors="backslashreplace"))  # of a file's undecodable name
    return report


def _inputs(texts: FilePath | Iterable[FilePath]) -> list[Path]:
    paths = [Path(x).expanduser() for x in ([texts] if isinstance(texts, str | os.PathLike) else texts)]
    if not paths:
        raise ValueError("prepare needs at least one file of text.")
    for path in paths:
        if stat.S_ISDIR(path.stat().st_mode):
            raise IsADirectoryError(errno.EISDIR, "Is a folder; name the files in it", str(path))
    return paths


def _cleaned(
    paths: Sequence[Path], unit: Unit, field: str, cleaner: Cleaner, progress: Callable[[str], object]
) -> Iterator[Section]:
    report = cleaner.report
    for path in paths:
        for source, pieces in documents(path, unit, field):
            for section in cleaner.clean(pieces, source):
                progress(f"{report.read.bytes:,} bytes read")
                yield section
    if not report.kept.sections:
        reason, most = max(report.dropped.items(), key=lambda item: item[1].bytes)
        if not most.bytes:
            raise ValueError(f"there is no text in {paths[0] if len(paths) == 1 else 'the files'}.")
        source, text = most.examples[0].values()
        raise ValueError(
            f"cleaning left nothing. Most was dropped as {reason}, such as {text!r:.60} in {source}; "
            f"to keep such text, give --keep {reason}."
        )
