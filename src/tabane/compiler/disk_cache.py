"""Compiled kernels on disk. The cache is only ever a shortcut: whatever goes wrong with it, the kernel is rebuilt."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_FILE_LIMIT = 20_000
_DIGEST = hashlib.sha256().digest_size


class DiskCache:
    """Safe under concurrent processes: a file appears whole, by renaming, and carries its own checksum."""

    def __init__(self, salt: str) -> None:
        """`salt` must change whenever the same key could compile to something else."""
        root = os.environ.get("TABANE_CACHE_DIR") or platformdirs.user_cache_dir("tabane")
        self.folder = Path(root).expanduser().absolute() / "kernels"
        self._salt = salt
        self._writes = 0

    def get(self, key: str, build: Callable[[], bytes]) -> bytes:
        name = hashlib.sha256(f"{self._salt}\n{key}".encode()).hexdigest()[:40]
        path = self.folder / f"{name}.kernel"

        def checksum(code: bytes) -> bytes:
            return hashlib.sha256(name.encode() + code).digest()

        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:_DIGEST] == checksum(stored[_DIGEST:]):
                return stored[_DIGEST:]
        code = build()
        with contextlib.suppress(OSError):
            self._write(path, checksum(code) + code)
        return code

    def _write(self, path: Path, content: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that will be run
        descriptor, draft = tempfile.mkstemp(".kernel", "draft-", self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if self._writes % 1000 == 0:
            self._trim()
        self._writes += 1

    def _trim(self) -> None:
        names = [name for name in os.listdir(self.folder) if name.endswith(".kernel")]
        if len(names) > _FILE_LIMIT:
            for path in sorted((self.folder / name for name in names), key=os.path.getmtime)[: len(names) // 2]:
                path.unlink(missing_ok=True)
