"""The checkpoint file: all that is needed to resume a run. See docs/formats.md."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

import tabane as tb
from tabane import Tensor
from tabane.data.lines import FilePath
from tabane.train.settings import differences

FILE_NAME = "checkpoint.safetensors"
_FORMAT = "tabane-checkpoint"
_VERSION = 1
_RESERVED = ("format", "version", "step", "random", "settings")


class Stateful(Protocol):
    """A Module, an optimizer, a schedule, a DataLoader, or anything else with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Checkpoint:
    """
    Attributes:
        random: the position of `tb.random`'s stream.
        settings: what must be unchanged for the run to resume.
        parts: state dicts, by name.
    """

    step: int
    random: int
    settings: dict[str, Any]
    parts: dict[str, Any]

    @classmethod
    def of(cls, parts: Mapping[str, Stateful], step: int = 0, settings: Mapping[str, Any] | None = None) -> Self:
        """A snapshot, which later training does not change. It copies no tensor."""
        if taken := [name for name in parts if name in _RESERVED]:
            raise ValueError(f"a checkpoint has a {taken[0]!r} of its own; give that part another name.")
        states = {name: part.state_dict() for name, part in parts.items()}
        tb.eval(states)
        return cls(step, tb.random.get_state(), _frozen(settings or {}), _frozen(states))

    def save(self, folder: FilePath) -> None:
        header = dict(zip(_RESERVED, (_FORMAT, _VERSION, self.step, self.random, self.settings)))
        (folder := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        tb.save(folder / FILE_NAME, header | self.parts)

    @classmethod
    def load(cls, folder: FilePath) -> Self:
        path = Path(folder, FILE_NAME).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"there is no {path}; give the folder of a run.")
        match tb.load(path):
            case {"format": str(kind), "version": int(version)} if kind == _FORMAT and version > _VERSION:
                raise tb.FormatError(
                    f"{path} is a version {version} checkpoint, and this Tabane reads up to {_VERSION}; upgrade Tabane."
                )
            case {"format": str(kind), "step": int(step), "random": int(random), "settings": dict(settings), **rest}:
                if kind == _FORMAT and rest.pop("version", None) == _VERSION:
                    return cls(step, random, settings, {str(name): part for name, part in rest.items()})
        raise tb.FormatError(f"{path} is not the checkpoint of a run; use another folder.")

    def differences(self, parts: Mapping[str, Stateful], settings: Mapping[str, Any]) -> str:
        """How a run departs from the one that was saved, in words, or an empty string."""
        changed = differences(self.settings, _frozen(settings))
        return changed or differences({"the list of parts": sorted(self.parts)}, {"the list of parts": sorted(parts)})

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        """Loads each of these parts, and the random stream."""
        for name, part in parts.items():
            try:
                part.load_state_dict(self.parts[name])
            except Exception as error:
                error.add_note(f"This was the {name!r} of the checkpoint of step {self.step}.")
                raise
        tb.random.set_state(self.random)

    def peaks(self) -> dict[str, float]:
        """The largest magnitude in each array, by its dotted path. It is NaN if the array holds one."""
        with np.errstate(invalid="ignore"):
            return {name: max(float(x.max()), -float(x.min())) for name, x in _arrays(self.parts, "") if x.size}


def _frozen(state: Any) -> Any:
    """Tensors are immutable, so a view of one is a snapshot. Whatever else could change is copied."""
    if isinstance(state, Mapping):
        return {key: _frozen(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(map(_frozen, state))
    if isinstance(state, Tensor) and state.batch_size is None:
        return np.asarray(state)
    return state.copy() if isinstance(state, np.ndarray) else state


def _arrays(state: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(state, Tensor | np.ndarray):
        yield path[1:], np.asarray(state)
    elif isinstance(state, dict | list | tuple):
        for key, value in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _arrays(value, f"{path}.{key}")
