"""Telling `tb.profile` which updates had to copy a Variable instead of overwriting it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from tabane.runtime.counters import counters
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value
from tabane.tensors.origins import user_line


class CopyWatch:
    """Made before an atomic update. An old buffer that outlives the update is one that something else held."""

    def __init__(self, variables: Sequence[Tensor]) -> None:
        self._old = [weakref.ref(data) for x in variables if (data := x._value.data) is not None]

    def report(self, results: Sequence[Value]) -> None:
        reused = {None, *(value.data for value in results)}
        if copies := sum(reference() not in reused for reference in self._old):
            counters.note_forced_copies(user_line(), copies)
