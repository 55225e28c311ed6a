"""`tb.save` and `tb.load`: trees of tensors and plain scalars as safetensors files. See docs/formats.md."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import DTYPES, FLOATS, Array
from tabane.tensors.core import Tensor, eval
from tabane.tensors.functions.creation import Place, tensor

_VERSION = 1
_METADATA_KEY = "tabane"
_RESERVED_NAME = "__metadata__"
_STORED_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64"} | {f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)}


class FormatError(ValueError):
    """A file is damaged, is of another kind, or comes from a newer Tabane."""


def save(path: str | os.PathLike[str], arrays: Any) -> None:
    """Writes nested dicts, lists and tuples of tensors, NumPy arrays, numbers, strings and None.

    The file is replaced in one step: after an error or a crash, it holds either its old contents or the new.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first, as in tb.save(path, arrays); got a {type(path).__name__}.")
    found: dict[str, Tensor | Array] = {}
    header = json.dumps({"version": _VERSION, "tree": _encode(arrays, (), found)})
    if any(isinstance(x, Tensor) for x in found.values()):  # a background save must not set off pending work
        eval(found)
    # safetensors copies the bytes as they lie in memory, whatever the strides.
    dense = {name: np.asarray(x, order="C") for name, x in found.items()}
    try:
        with replacing(Path(path)) as draft:
            save_file(dense, draft, {_METADATA_KEY: header})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # the user's path, not the draft's


def load(path: str | os.PathLike[str], device: Place = None) -> Any:
    """Reads what `save` wrote, with a Tensor for each array. Any other safetensors file gives a dict of Tensors."""
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # Python's errors name the file and the cause; those of safetensors do not
    try:
        with safe_open(path, framework="np") as file:
            header = (file.metadata() or {}).get(_METADATA_KEY)
            tensors = {name: _read(path, file, name, device) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise FormatError(f"{path} is truncated or is not a safetensors file ({error}).") from None
    if header is None:
        return tensors
    try:
        contents = json.loads(header)
        if (version := contents["version"]) <= _VERSION:
            return _decode(contents["tree"], tensors)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is damaged: its metadata does not describe its tensors ({error!r}).") from None
    raise FormatError(f"{path} has format version {version}, and this Tabane reads up to {_VERSION}; upgrade Tabane.")


def _read(path: str | os.PathLike[str], file: Any, name: str, device: Place) -> Tensor:
    if (stored := file.get_slice(name).get_dtype()) not in _STORED_DTYPES:
        raise FormatError(f"{path} holds {name!r} as {stored}, a dtype that Tabane does not have.")
    array = file.get_tensor(name)
    return tensor(array, array.dtype, device)


def _encode(item: Any, keys: tuple[Any, ...], found: dict[str, Tensor | Array]) -> Any:
    """The JSON form of `item`, which lies at `keys` in the tree. Its arrays are added to `found`."""
    if isinstance(item, Tensor | np.ndarray):
        _check_storable(item, keys)
        name = ".".join(map(str, keys))
        while name in found or name == _RESERVED_NAME:
            name += "'"
        found[name] = item
        return {"tensor": name}
    if isinstance(item, Mapping):
        return {"dict": [[_scalar(key, keys), _encode(value, (*keys, key), found)] for key, value in item.items()]}
    if isinstance(item, list | tuple):
        items = [_encode(value, (*keys, i), found) for i, value in enumerate(item)]
        return items if isinstance(item, list) else {"tuple": items}
    return _scalar(item, keys)


def _scalar(item: Any, keys: tuple[Any, ...]) -> Any:
    if isinstance(item, np.generic) and item.dtype in DTYPES:
        item = float(item) if item.dtype in FLOATS else item.item()
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": str(item)}
    if item is None or isinstance(item, int | float | str):
        return item
    remedy = "save its state_dict()" if hasattr(item, "state_dict") else "use arrays, numbers, strings or None"
    raise TypeError(f"save cannot store the {type(item).__name__} in {_place(keys)}; {remedy}.")


def _check_storable(x: Tensor | Array, keys: tuple[Any, ...]) -> None:
    if x.dtype.newbyteorder("=") not in DTYPES:
        raise DTypeError(f"save cannot store {_place(keys)}, whose dtype is {x.dtype}; convert it with astype().")
    if isinstance(x, Tensor) and x.batch_size is not None:
        raise ShapeError(f"save cannot store the hidden batch of {x.batch_size} in {_place(keys)}; use unbatched().")


def _place(keys: tuple[Any, ...]) -> str:
    return "arrays" + "".join(f"[{key!r}]" for key in keys)


def _decode(item: Any, tensors: dict[str, Tensor]) -> Any:
    match item:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return {_decode(key, tensors): _decode(value, tensors) for key, value in pairs}
        case {"tuple": items}:
            return tuple(_decode(value, tensors) for value in items)
        case {"float": text}:
            return float(text)
        case list():
            return [_decode(value, tensors) for value in item]
        case dict():
            raise KeyError(*item)
    return item


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path`, durably, if the block succeeds."""

    import tempfile

    path = Path(os.path.realpath(path))  # a symbolic link stays one
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "Exists and is not a regular file")
    with tempfile.TemporaryDirectory(".draft", f".{path.name[:48]}.", path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        yield draft
        draft.chmod(mode)
        _sync(draft)
        draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
