"""Copying a shard to local disk, decompressed and checked on the way.

A copy is named by its checksum and appears by renaming. One that is found there is checked before it is first used.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from types import SimpleNamespace

from tabane.data.extras import from_extra
from tabane.data.manifest import Shard
from tabane.data.read_ahead import read_ahead, stop_if_unwanted
from tabane.data.sources import CHUNK, Source
from tabane.tensors.serialization import FormatError

_CHUNKS_AHEAD = 8
_LOCK_POLL = 0.005  # seconds
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def damaged(where: object, fault: str) -> FormatError:
    return FormatError(f"the shard {where} is damaged: {fault}; copy or write it again.")


def stage(source: Source, shard: Shard, is_compressed: bool, cache: Path, checked: set[Path]) -> Path:
    """The shard's local copy, which is made now unless it exists or another thread or process is making it.

    `checked` collects the copies that are known to be right, so that each is hashed once.
    """
    path = cache / f"{shard.sha256}.shard"
    if _is_staged(path, shard, checked):
        return path
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with _locked(path.with_suffix(".lock")):
            if not _is_staged(path, shard, checked):
                _write(contents(source, shard, is_compressed), shard.size, path)
                checked.add(path)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            error.errno,
            f"{cache} has no room for the {shard.size:,} bytes of {source.where(shard.file)} ({error.strerror}); "
            "free some space, or give a cache on a larger disk.",
        ) from None
    return path


def contents(source: Source, shard: Shard, is_compressed: bool) -> Generator[bytes]:
    """The shard's bytes, never more than its stated size. At their end, it raises unless they were the right ones."""
    where, checksum = source.where(shard.file), hashlib.sha256()
    # One thread keeps the transfer going while this one decompresses, checks and writes.
    with (
        contextlib.closing(source.chunks(shard.file)) as stored,
        read_ahead(lambda _: next(stored, b""), itertools.count(), 1, _CHUNKS_AHEAD) as arriving,
    ):
        chunks = _exactly(shard.stored_size, itertools.takewhile(len, arriving), where, "has")
        if is_compressed:
            chunks = _exactly(shard.size, _decompressed(chunks, where), where, "decompresses to")
        for chunk in chunks:
            checksum.update(chunk)
            yield chunk
    if checksum.hexdigest() != shard.sha256:
        raise damaged(where, "its SHA-256 is not the manifest's")


def _exactly(size: int, chunks: Iterator[bytes], where: str, verb: str) -> Iterator[bytes]:
    seen = 0
    for chunk in chunks:
        stop_if_unwanted()
        if (seen := seen + len(chunk)) > size:
            raise damaged(where, f"it {verb} more than the manifest's {size:,} bytes")
        yield chunk
    if seen < size:
        raise damaged(where, f"it {verb} only {seen:,} of the manifest's {size:,} bytes")


def _decompressed(chunks: Iterator[bytes], where: str) -> Iterator[bytes]:
    zstandard = from_extra("zstandard", "staging")
    file = SimpleNamespace(read=lambda _: next(chunks, b""))
    reader = zstandard.ZstdDecompressor().stream_reader(file, read_size=CHUNK, read_across_frames=True)
    try:
        while chunk := reader.read(CHUNK):
            yield chunk
    except zstandard.ZstdError as error:
        raise damaged(where, str(error)) from None


def _is_staged(path: Path, shard: Shard, checked: set[Path]) -> bool:
    if not path.is_file() or path.stat().st_size != shard.size:
        return False
    if path not in checked:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == shard.sha256:
                checked.add(path)
    return path in checked


def _write(chunks: Generator[bytes], size: int, path: Path) -> None:
    draft = path.with_suffix(".draft")  # the lock guards this name, so a killed process's draft is not left for good
    draft.unlink(missing_ok=True)
    if shutil.disk_usage(path.parent).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        with contextlib.closing(chunks), draft.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases the lock if its holder dies. Polling lets a thread give up when it is no longer wanted."""
    with path.open("ab") as file:
        while True:
            stop_if_unwanted()
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_LOCK_POLL)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a forked child has the descriptor
