"""The checkpoint file: all that is needed to resume a run. See docs/formats.md."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

import tabane as tb
from tabane import Tensor
from tabane.data.lines import FilePath
from tabane.distributed import Group
from tabane.parallel.checkpoints import PIECE, load_pieces, own_state, require_pieces, save_pieces, world_of
from tabane.train.agreement import together
from tabane.train.settings import differences

FILE_NAME = "checkpoint.safetensors"
_FORMAT = "tabane-checkpoint"
_VERSION = 1
_RESERVED = ("format", "version", "step", "random", "settings", "pieces")
_PIECES = "checkpoint-{}-{}.pieces"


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
        parts: state dicts, by name. Those that were loaded are whole; in a snapshot of many ranks, they are this one's.
        world, pieces: for such a snapshot, the ranks and the name of the folder for their files.
    """

    step: int
    random: int
    settings: dict[str, Any]
    parts: dict[str, Any]
    world: Group = field(default_factory=lambda: Group("alone"), compare=False)
    pieces: str | None = None

    @classmethod
    def of(cls, parts: Mapping[str, Stateful], step: int = 0, settings: Mapping[str, Any] | None = None) -> Self:
        """A snapshot, which later training does not change. It copies no tensor. It is collective, as is `save`."""
        if taken := [name for name in parts if name in _RESERVED]:
            raise ValueError(f"a checkpoint has a {taken[0]!r} of its own; give that part another name.")
        world = world_of(parts.values())
        states = {name: own_state(part, world.rank) for name, part in parts.items()}
        tb.eval(states)
        # A name of its own, so that a save never touches the files of the checkpoint that it replaces.
        [pieces, *_] = world.gather_objects(_PIECES.format(step, secrets.token_hex(4)), name="a checkpoint")
        state = step, tb.random.get_state(), _frozen(settings or {}), _frozen(states)
        return cls(*state, world, pieces if world.size > 1 else None)

    def save(self, folder: FilePath) -> None:
        folder = Path(folder).expanduser()
        with together(self.world, "writing a checkpoint"):
            folder.mkdir(parents=True, exist_ok=True)
            self.write_pieces(folder)
        with together(self.world, "committing a checkpoint"):
            self.commit(folder)

    def write_pieces(self, folder: Path) -> None:
        if self.pieces:
            save_pieces(folder / self.pieces, self.world.rank, self.parts)

    def commit(self, folder: Path) -> None:
        """Once every rank has written its pieces, rank 0 replaces the folder's checkpoint in one step."""
        if self.world.rank:
            return
        header = dict(zip(_RESERVED, (_FORMAT, _VERSION, self.step, self.random, self.settings)))
        if self.pieces:
            require_pieces(folder / self.pieces, self.world.size)
        contents = {"pieces": {"folder": self.pieces, "ranks": self.world.size}} if self.pieces else self.parts
        tb.save(folder / FILE_NAME, header | contents)
        for stale in folder.glob(_PIECES.format("[0-9]*", "[0-9a-f]" * 8)):
            if stale.name != self.pieces:
                shutil.rmtree(stale, ignore_errors=True)  # the next save tries again

    @classmethod
    def load(cls, folder: FilePath) -> Self:
        """Whatever layout saved it, this gives whole arrays, and needs no other rank."""
        head = cls._read(folder)
        while pieces := head.parts.get("pieces"):
            try:
                where = Path(folder, Path(pieces["folder"]).name).expanduser()
                return cls(head.step, head.random, head.settings, load_pieces(where, pieces["ranks"]))
            except FileNotFoundError:  # the run may have saved again meanwhile
                if (head := cls._read(folder)).parts.get("pieces") == pieces:
                    raise
        return head

    @classmethod
    def _read(cls, folder: FilePath) -> Self:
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


def peaks(states: Mapping[str, Any]) -> dict[str, float]:
    """The largest magnitude in each array, by its dotted path. It is NaN if the array holds one."""
    with np.errstate(invalid="ignore"):
        return {name: max(float(x.max()), -float(x.min())) for name, x in _arrays(states, "") if x.size}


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
    elif isinstance(state, dict) and PIECE in state:
        yield from _arrays(state["values"], path)
    elif isinstance(state, dict | list | tuple):
        for key, value in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _arrays(value, f"{path}.{key}")
