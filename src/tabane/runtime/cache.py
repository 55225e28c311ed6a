"""A dictionary with a size limit."""

from __future__ import annotations

from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class Cache(dict[_Key, _Item]):
    """Forgets its oldest entries. Look-ups are a plain dict's, which is why it is not least-recently-used."""

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def put(self, key: _Key, item: _Item) -> _Item:
        if len(self) >= self.limit:
            for oldest in list(self)[: 1 + self.limit // 8]:
                self.pop(oldest, None)
        self[key] = item
        return item
