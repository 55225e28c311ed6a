"""The files of a checkpoint on the Hub: config.json, and one safetensors file or several with an index."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tabane.ir.types import Array
from tabane.models.hub_fields import HubFields
from tabane.tensors.serialization import FormatError, replacing

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
_OUR_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")


class Stored(NamedTuple):
    """A tensor in a file, not yet read."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self) -> Array:
        # The file is mapped anew for each tensor, so that pages already copied do not stay resident.
        with _opened(self.path) as file:
            array: Array = file.get_tensor(self.key)
        return array


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for Python's error, which names the file
    try:
        with safe_open(path, framework="np") as file:
            yield file
    except SafetensorError as error:
        raise FormatError(f"{path} is truncated or is not a safetensors file ({error}); fetch it again.") from None


def contents_of(path: Path) -> dict[str, Stored]:
    with _opened(path) as file:
        headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {key: Stored(path, key, tuple(x.get_shape()), x.get_dtype()) for key, x in headers.items()}


def shard_names(index: Path) -> dict[str, str]:
    """Each key's file, which must lie beside the index."""
    names: dict[str, str] = HubFields.read(index).take("weight_map", kind=dict)
    for key, name in names.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]+\.safetensors", name):
            raise FormatError(f"{index} puts {key!r} in {name!r}; a shard must be a .safetensors file in its folder.")
    return names


def write_tensors(path: Path, arrays: Mapping[str, Array], commits: contextlib.ExitStack) -> None:
    """Writes a draft, which takes the place of `path` when `commits` closes."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    draft = commits.enter_context(replacing(path))
    try:
        save_file({key: np.asarray(x, order="C") for key, x in arrays.items()}, draft, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    with draft.open("rb+") as file:
        os.fsync(file.fileno())  # a full disk must show before any file is replaced


def write_settings(path: Path, settings: Mapping[str, Any], commits: contextlib.ExitStack) -> bool:
    """Like `write_tensors`, for JSON. Returns whether the file will change."""
    text = (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()
    commits.enter_context(replacing(path)).write_bytes(text)
    return not path.is_file() or path.read_bytes() != text


def write_checkpoint(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Array], shard_bytes: int) -> None:
    """All is written before anything is replaced, and one rename or unlink then switches the weights.

    If config.json changes too, it is absent during the renames, so that it never describes another model's weights.
    """
    if shard_bytes < 1:
        raise ValueError(f"save_pretrained needs a positive max_shard_bytes, got {shard_bytes}.")
    folder.mkdir(parents=True, exist_ok=True)
    shards = _named(_split(weights, shard_bytes), folder)
    with contextlib.ExitStack() as commits:  # it commits in reverse order
        changed = write_settings(folder / CONFIG, config, commits)
        # Readers prefer the single file to an index.
        outdated = folder / (INDEX if WEIGHTS in shards else WEIGHTS)
        commits.push(lambda error, *_: None if error else outdated.unlink(missing_ok=True))
        if WEIGHTS not in shards:
            size = sum(x.nbytes for x in weights.values())
            files = {key: name for name, shard in shards.items() for key in shard}
            write_settings(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files}, commits)
        for name, shard in shards.items():
            write_tensors(folder / name, shard, commits)
        if changed:
            (folder / CONFIG).unlink(missing_ok=True)
    for path in folder.iterdir():
        if _OUR_SHARD.fullmatch(path.name) and path.name not in shards:
            path.unlink()


def _split(weights: Mapping[str, Array], shard_bytes: int) -> list[dict[str, Array]]:
    shards: list[dict[str, Array]] = [{}]
    size = 0
    for key, array in weights.items():
        if shards[-1] and size + array.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][key] = array
        size += array.nbytes
    return shards


def _named(shards: list[dict[str, Array]], folder: Path) -> dict[str, dict[str, Array]]:
    """Several shards get names that are not in use, since the old index must stay valid until it is replaced."""
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    options = (
        [f"model-{i + 1:05}-of-{len(shards):05}{end}.safetensors" for i in range(len(shards))] for end in suffixes
    )
    return dict(zip(next(names for names in options if not any((folder / name).exists() for name in names)), shards))
