"""An output folder that appears whole or not at all, and takes the place of nothing unasked."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabane.data.corpus.prepared import files_of


@contextlib.contextmanager
def appearing(out: Path, inputs: Sequence[Path], overwrite: bool) -> Iterator[Path]:
    """Gives a draft folder, which becomes `out` if the block succeeds."""
    _check(out, inputs, overwrite)
    place = Path(os.path.realpath(out))  # a symbolic link stays one
    if place.is_mount() or place == Path.cwd():
        raise ValueError(
            f"{out} is the working folder or a mount point, which cannot be replaced; name a folder in it."
        )
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", f".{place.name[:48]}.", place.parent) as scratch:
        draft, earlier = Path(scratch, "new"), Path(scratch, "earlier")
        draft.mkdir()
        yield draft
        _check(out, inputs, overwrite)  # hours may have passed
        try:
            if overwrite and place.exists():
                place.rename(earlier)
            draft.rename(place)  # replaces only an empty folder
        finally:
            if earlier.exists() and not place.exists():
                earlier.rename(place)


def _check(out: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} is a file; name a new folder for the output.")
    for path in inputs:
        if path.resolve().is_relative_to(out.resolve()):
            raise FileExistsError(f"{out} holds the input {path}; name a new folder for the output.")
    names = {path.name for path in out.iterdir()}
    if foreign := sorted(names - files_of(out)):
        raise FileExistsError(f"{out} holds {foreign[0]!r}, which is no part of a prepared corpus; name a new folder.")
    if names and not overwrite:
        raise FileExistsError(f"{out} already holds a prepared corpus; name a new folder, or give --overwrite.")
