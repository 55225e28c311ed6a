"""What decides a run's result, and how two runs differ in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tabane import optim
from tabane.optim.lr_scheduler import LRScheduler

_SHOWN = 4


def settings_of(optimizer: optim.Optimizer | optim.SAM, schedule: LRScheduler | None) -> dict[str, Any]:
    """Loading their state would undo a change of these, or mix it with the old ones, without a word."""
    inner = optimizer.optimizer if isinstance(optimizer, optim.SAM) else optimizer
    groups = {f"group {number}": _plain(group) for number, group in enumerate(optimizer.param_groups)}
    return {
        "optimizer": {"class": type(inner).__name__, "rho": getattr(optimizer, "rho", None), **groups},
        "schedule": schedule and _of_schedule(schedule),
    }


def _of_schedule(schedule: LRScheduler) -> dict[str, Any]:
    inner = {f"part {number}": _of_schedule(x) for number, x in enumerate(getattr(schedule, "schedulers", ()))}
    return {"class": type(schedule).__name__, **_plain(vars(schedule)), **inner}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    found = list(_phrases(old, new, ""))
    return "; ".join(found if len(found) <= _SHOWN else [*found[:_SHOWN], f"and {len(found) - _SHOWN} more"])


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in attributes.items() if not name.startswith("_") and _is_plain(x)}


def _is_plain(x: Any) -> bool:
    return all(map(_is_plain, x)) if isinstance(x, list | tuple) else isinstance(x, int | float | str | None)


def _phrases(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _phrases(old.get(key), new.get(key), f"{name}{key} ")
    elif old != new:
        length = 12 if name.endswith("sha256 ") else None
        yield f"{name}was {str(old)[:length]} and is now {str(new)[:length]}"
