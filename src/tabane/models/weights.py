"""Filling a model's weights from a checkpoint's tensors, once all of them are known to fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tabane.ir.errors import ShapeError
from tabane.ir.types import FLOATS, Array
from tabane.models.hub_fields import UnsupportedError
from tabane.models.weight_files import Stored
from tabane.nn.loading import listed
from tabane.tensors.serialization import FormatError
from tabane.tensors.variables import Variable

Keys = str | list[str]  # a weight's key, or a key for each slice of its axis 0
_STORED_FLOATS = ("F64", "F32", "F16", "BF16")


def each_key(names: Iterable[Keys]) -> list[str]:
    return [key for keys in names for key in ([keys] if isinstance(keys, str) else keys)]


def fill(weights: Sequence[tuple[Variable, Sequence[Keys]]], stored: Mapping[str, Stored], source: str) -> None:
    """Assigns each weight from whichever of its names are stored. Every stored tensor must be used."""
    present = [(x, [keys for keys in names if set(each_key([keys])) <= stored.keys()]) for x, names in weights]
    absent = [names[0] for (_, names), (_, found) in zip(weights, present) if not found]
    known = set(each_key(absent + [keys for _, found in present for keys in found]))
    faults = {
        "lacks": [key for key in each_key(absent) if key not in stored],
        "has the unexpected": [key for key in stored if key not in known],
    }
    if any(faults.values()):
        found = ", and ".join(f"{fault} {listed(keys)}" for fault, keys in faults.items() if keys)
        raise UnsupportedError(f"the weights of {source} do not fit its configuration: it {found}.")
    for variable, names in present:
        for keys in names:
            for key in each_key([keys]):
                _check(stored[key], variable.shape if isinstance(keys, str) else variable.shape[1:], variable)
    # Each passes through a temporary copy, so the largest go first, while the rest take no memory yet.
    for variable, (first, *tied) in sorted(present, key=lambda pair: -pair[0].size):
        array = _read(first, stored)
        for other in tied:
            if not np.array_equal(array, _read(other, stored)):
                raise FormatError(
                    f"{source} has different values for {first!r} and {other!r}, which its configuration ties."
                )
        variable.assign(array)
        del array


def _check(tensor: Stored, shape: tuple[int, ...], variable: Variable) -> None:
    if tensor.shape != shape:
        raise ShapeError(f"{tensor.path} has {tensor.key!r} of shape {tensor.shape}, and the model needs {shape}.")
    if variable.dtype in FLOATS and tensor.dtype not in _STORED_FLOATS:
        raise UnsupportedError(
            f"{tensor.path} holds {tensor.key!r} as {tensor.dtype}, and Tabane reads {', '.join(_STORED_FLOATS)}; "
            "use a checkpoint that is not quantized."
        )


def _read(keys: Keys, stored: Mapping[str, Stored]) -> Array:
    return stored[keys].read() if isinstance(keys, str) else np.stack([stored[key].read() for key in keys])
