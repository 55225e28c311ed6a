"""State that is spread over ranks: what each saves of it, and how their files make it whole. See docs/formats.md."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tabane import nn, optim
from tabane.distributed.group import Group
from tabane.ir.types import Array
from tabane.parallel.pieces import Piece
from tabane.parallel.sharing import Sharing
from tabane.tensors.core import Tensor
from tabane.tensors.serialization import FormatError, load, save
from tabane.tensors.variables import Variable

PIECE = "__piece__"  # the key that marks a dict as a piece of an array


def world_of(parts: Iterable[Any]) -> Group:
    """The ranks over which these models and optimizers are spread: this process alone, if none is."""
    spread = (p.sharing for part in parts for p in _parameters(part))
    return next((x.mesh.world for x in spread if isinstance(x, Sharing)), Group("alone"))


def own_state(part: Any, rank: int) -> Any:
    """What this rank must save of a part's state dict: its pieces of Parameters, and on rank 0 all that is whole.

    A Parameter that a part's `state_dict` gives as it is, and not detached, is saved in pieces too.
    """
    if isinstance(part, nn.Module) and any(p.sharing for p in part.parameters()):
        return _own(part._saved(), rank)
    state = part.state_dict()
    if not (isinstance(part, optim.Optimizer | optim.SAM) and any(p.sharing for p in _parameters(part))):
        return _own(state, rank)
    parameters, entries = _parameters(part), {}
    for index, entry in state["state"].items():
        p = parameters[int(index)]
        if not isinstance(p.sharing, Sharing):
            entries[index] = _own(entry, rank)
        elif p.held is not None and p.sharing.is_primary(p):
            entries[index] = {k: _piece(p, x) if np.shape(x) == p.held.shape else x for k, x in entry.items()}
            entries[index]["step"] = entry["step"]
    return {**_own(state | {"state": None}, rank), "state": entries}


def save_pieces(folder: Path, rank: int, states: Any) -> None:
    folder.mkdir(exist_ok=True)
    save(_file(folder, rank), states)


def require_pieces(folder: Path, ranks: int) -> None:
    """Raises unless every rank's file can be seen from here."""
    present = set(os.listdir(folder))
    if missing := [rank for rank in range(ranks) if _file(folder, rank).name not in present]:
        raise OSError(f"rank 0 cannot see {_file(folder, missing[0])}; use a folder that all the nodes share.")


def load_pieces(folder: Path, ranks: int) -> Any:
    """The states as one process would have saved them, whatever layout did."""
    try:
        states = None
        for rank in range(ranks):
            states = _merged(states, load(_file(folder, rank)))
        return _finished(states, folder, "")
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise FormatError(f"the files in {folder} do not belong together ({error!r}).") from None


def _file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"


def _parameters(part: Any) -> list[Variable]:
    if isinstance(part, optim.Optimizer | optim.SAM):
        return [p for group in part.param_groups for p in group["params"]]
    return list(part.parameters()) if isinstance(part, nn.Module) else []


def _own(state: Any, rank: int) -> Any:
    """None stands for what another rank saves."""
    if isinstance(state, Mapping):
        return {key: _own(value, rank) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(_own(value, rank) for value in state)
    if isinstance(state, Variable) and isinstance(state.sharing, Sharing):
        is_own = state.held is not None and state.sharing.is_primary(state)
        return _piece(state, state.held.detach()) if state.held is not None and is_own else None
    return None if rank else state.detach() if isinstance(state, Variable) else state


def _piece(parameter: Variable, local: Tensor) -> Any:
    assert isinstance(parameter.sharing, Sharing)
    piece = parameter.sharing.piece_of(parameter)
    return {PIECE: piece.as_json(), "values": local} if piece and (piece.splits or piece.flat) else local


@dataclass
class _Assembly:
    whole: Array
    is_filled: Array


def _merged(sofar: Any, found: Any) -> Any:
    if isinstance(found, dict) and PIECE in found:
        piece, local = Piece.from_json(found[PIECE]), np.asarray(found["values"])
        sofar = sofar or _Assembly(np.zeros(piece.shape, local.dtype), np.zeros(piece.shape, bool))
        piece.fill(sofar.whole, local)
        piece.fill(sofar.is_filled, np.ones(local.shape, bool))
        return sofar
    if isinstance(found, dict):
        sofar = sofar or {}
        return sofar | {key: _merged(sofar.get(key), value) for key, value in found.items()}
    if isinstance(found, list | tuple):
        return type(found)(map(_merged, sofar or [None] * len(found), found))
    return found if sofar is None else sofar


def _finished(state: Any, folder: Path, path: str) -> Any:
    if isinstance(state, dict):
        return {key: _finished(value, folder, f"{path}.{key}") for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(_finished(value, folder, f"{path}.{i}") for i, value in enumerate(state))
    if isinstance(state, _Assembly) and not state.is_filled.all():
        raise FormatError(f"the files in {folder} hold only some pieces of {path[1:]}.")
    return state.whole if isinstance(state, _Assembly) else state
