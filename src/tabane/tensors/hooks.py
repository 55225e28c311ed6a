"""Class attributes that are in place only while a function is traced, so that other code pays nothing for them."""

from __future__ import annotations

import os
import threading
from typing import Any

_switching = threading.RLock()
os.register_at_fork(before=_switching.acquire, after_in_parent=_switching.release, after_in_child=_switching.release)


class Hook:
    """Overrides an inherited attribute of `cls` for as long as any thread is inside a `with` block."""

    def __init__(self, cls: type, name: str, attribute: Any) -> None:
        self._cls, self._name, self._attribute, self._users = cls, name, attribute, 0

    def __enter__(self) -> None:
        with _switching:
            self._users += 1
            setattr(self._cls, self._name, self._attribute)

    def __exit__(self, *error: object) -> None:
        with _switching:
            self._users -= 1
            if not self._users:
                delattr(self._cls, self._name)
