"""Where shards come from: a folder, or an fsspec URL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from tabane.data.extras import from_extra
from tabane.data.lines import FilePath

CHUNK = 1 << 20
_SILENCE = 60  # seconds after which a server counts as gone


class Source:
    """
    Attributes:
        folder: None for a URL.
    """

    def __init__(self, location: FilePath, storage_options: Mapping[str, Any] | None = None) -> None:
        self._location = os.fspath(location)
        self.folder = None if "://" in self._location else Path(location).expanduser().absolute()
        if self.folder:
            if storage_options:
                raise ValueError(f"storage_options are for a URL, and {location} is a folder; leave them out.")
            return
        options = dict(storage_options or {})
        self._open_options: dict[str, Any] = {}
        if self._location.startswith(("http://", "https://")):
            # By default aiohttp allows five minutes for a whole transfer.
            timeout = from_extra("aiohttp", "staging").ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
            # One streamed request for each file. Given any size, which a stream ignores, fsspec does not ask for it.
            self._open_options = {"block_size": 0, "size": -1}
        self._system, self._root = from_extra("fsspec", "staging").url_to_fs(self._location, **options)

    def where(self, name: str) -> str:
        return f"{self._location.rstrip('/')}/{name}"

    def chunks(self, name: str) -> Generator[bytes]:
        """A file's bytes as they arrive, at most `CHUNK` at a time."""
        try:
            with self._open(name) as file:
                while chunk := file.read(CHUNK):
                    yield chunk
        except Exception as error:  # each of fsspec's protocols raises its own library's classes
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"{self.where(name)} cannot be read ({type(error).__name__}: {error}).") from error

    def _open(self, name: str) -> contextlib.AbstractContextManager[Any]:
        if self.folder:
            return (self.folder / name).open("rb")
        return contextlib.closing(self._system.open(f"{self._root.rstrip('/')}/{name}", "rb", **self._open_options))
