"""How a job's ranks are divided among the kinds of parallelism."""

from __future__ import annotations

import dataclasses
import difflib
from dataclasses import dataclass, field
from typing import Any, Self

from tabane.parallel import schedules

_SWITCH = {"0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True)
class Layout:
    """Written as "dp=2,tp=2,zero=1", with the defaults left out."""

    dp: int = 1  # data ranks
    tp: int = 1  # tensor ranks
    cp: int = 1  # context ranks
    pp: int = 1  # pipeline ranks
    ep: int = 1  # expert ranks, which are the data ranks
    zero: int = 0  # ZeRO shards the optimizer's state (1), the gradients too (2), and the weights too (3)
    sp: bool = False  # whether the tensor ranks split the sequence between their products
    virtual: int = 1  # stages on each pipeline rank
    schedule: str = "1f1b"
    _states_dp: bool = field(default=False, compare=False, repr=False, kw_only=True)  # "dp=1" is not an omission

    def __post_init__(self) -> None:
        for name in ("dp", "tp", "cp", "pp", "ep", "virtual"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise ValueError(f"a layout's {name} must be a whole number of 1 or more, got {size!r}.")
        if self.zero not in range(4):
            raise ValueError(f"a layout's zero must be 0, 1, 2 or 3, got {self.zero!r}.")
        if self.ep not in (1, self.dp):
            raise ValueError(f"experts share the data axis, so ep must be 1 or dp, got ep={self.ep} and dp={self.dp}.")
        if self.sp and self.tp < 2:
            raise ValueError(f"sequence parallelism needs tp ≥ 2, got tp={self.tp}; raise tp or leave out sp.")
        schedules.check(self.schedule, self.pp, self.virtual)

    @classmethod
    def parse(cls, text: str) -> Self:
        given: dict[str, Any] = {}
        for item in text.split(","):
            name, equals, value = (part.strip() for part in item.partition("="))
            if not (name and equals and value):
                raise ValueError(f"a layout is written like 'dp=2,tp=2', and {text!r} has the item {item!r}.")
            if name not in _DEFAULTS:
                [nearest] = difflib.get_close_matches(name.lower(), _DEFAULTS, 1, cutoff=0)
                raise ValueError(
                    f"the layout {text!r} has the unknown key {name!r}; the nearest of {', '.join(_DEFAULTS)} "
                    f"is {nearest!r}."
                )
            if name in given:
                raise ValueError(f"the layout {text!r} sets {name} twice; keep one.")
            given[name] = _value_of(name, value)
        return cls(**{"dp": max(given.get("ep", 1), 1)} | given, _states_dp="dp" in given)

    def __str__(self) -> str:
        changed = {name: value for name, default in _DEFAULTS.items() if (value := getattr(self, name)) != default}
        return ",".join(f"{name}={1 if value is True else value}" for name, value in changed.items()) or "dp=1"

    @property
    def ranks(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    def fitted(self, ranks: int) -> Self:
        """This layout on so many ranks. If dp was omitted, it takes those that the other axes leave."""
        if ranks == self.ranks:
            return self
        if self.dp > 1 or self._states_dp:
            raise ValueError(
                f"ranks must equal tp × cp × pp × dp, and {self.tp} × {self.cp} × {self.pp} × {self.dp} = "
                f"{self.ranks}, not {ranks}. Change the layout or the number of ranks."
            )
        if ranks % self.ranks:
            raise ValueError(
                f"ranks must equal tp × cp × pp × dp, and {ranks} is not a multiple of tp × cp × pp = "
                f"{self.tp} × {self.cp} × {self.pp} = {self.ranks}. Change the layout or the number of ranks."
            )
        return dataclasses.replace(self, dp=ranks // self.ranks)


_DEFAULTS = {each.name: each.default for each in dataclasses.fields(Layout) if each.compare}


def _value_of(name: str, text: str) -> int | str:
    if name == "schedule":
        return text.lower()
    if name == "sp":
        if text.lower() not in _SWITCH:
            raise ValueError(f"a layout's sp must be 0 or 1, got {text!r}.")
        return _SWITCH[text.lower()]
    if not text.isdecimal():
        raise ValueError(f"a layout's {name} must be a whole number, got {text!r}.")
    return int(text)
