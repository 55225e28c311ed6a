"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub through its cache."""

from __future__ import annotations

import glob
import os
import re
from functools import partialmethod
from pathlib import Path

from tabane.data.extras import from_extra

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source:
    """A folder if there is one of that name, and otherwise `owner/name` on the Hub. Only named files are fetched."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name_or_folder)
        self._folder, self._revision = Path(self.name).expanduser(), revision
        self._is_local = self._folder.is_dir()
        if self._is_local and revision is not None:
            raise ValueError(f"{self.name} is a folder, so it has no revision {revision!r}; leave that out.")
        if not self._is_local and (self._folder.exists() or not _HUB_NAME.fullmatch(self.name)):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a name on the Hub, as in 'owner/model'.")

    def files(self, *names: str) -> dict[str, Path]:
        """Those of the files that the checkpoint has."""
        folder = self._folder if self._is_local else self._download(names)
        return {name: folder / name for name in names if (folder / name).is_file()}

    def _download(self, names: tuple[str, ...]) -> Path:
        hub, utils = from_extra("huggingface_hub", "hub"), from_extra("huggingface_hub.utils", "hub")
        patterns = list(map(glob.escape, names))
        # A progress bar shows only after a second, so that files from the cache print nothing.
        bar = type("LateBar", (utils.tqdm,), {"__init__": partialmethod(utils.tqdm.__init__, delay=1)})
        try:
            folder = Path(
                hub.snapshot_download(self.name, revision=self._revision, allow_patterns=patterns, tqdm_class=bar)
            )
        except (OSError, utils.HFValidationError) as error:
            raise OSError(f"{self.name!r} is not a folder, and cannot be fetched from the Hub: {error}") from error
        self._revision = folder.name  # the commit, so that later files come from the same one
        return folder
