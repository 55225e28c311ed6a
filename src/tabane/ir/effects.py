"""Work that goes on outside the device, such as a collective, in two halves so that kernels can run in between."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from tabane.ir.node import Primitive
from tabane.ir.types import Array, Type, int64

_tickets = itertools.count()
_waits: dict[int, Callable[[], Array]] = {}


def _begin(*operands: Array, action: Callable[..., Callable[[], Array]]) -> Array:
    _waits[ticket := next(_tickets)] = action(*(np.array(x, order="C") for x in operands))
    return np.asarray(ticket, int64)


# `action` takes copies of the operands, and gives a function that waits for the result. Actions begin in program order.
begin = Primitive("begin", lambda *operands, action: Type((), int64), _begin, heavy=True, listed=False)
finish = Primitive("finish", lambda x, type: type, lambda x, type: _waits.pop(int(x))(), heavy=True, listed=False)
