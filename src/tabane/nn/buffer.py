"""Buffers: a Module's state that no gradient trains."""

from __future__ import annotations

from typing import Any

from tabane.tensors.variables import Variable


class Buffer(Variable):
    """State such as a running mean, changed with `assign`. Unless `persistent`, state dicts leave it out."""

    __slots__ = ("persistent",)

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        super().__init__(data)
        self.persistent = persistent

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), (None, {"persistent": self.persistent})
