"""The stream of random keys. Each draw takes the next one, so a draw depends only on the seed and its turn."""

from __future__ import annotations

import operator
import os
import threading

from tabane.tensors.graph import Value, new_value
from tabane.tensors.kinds import NUMBER_KINDS
from tabane.tensors.tracing import current_trace

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(x: int) -> int:
    """SplitMix64's finalizer (Steele et al., 2014), a bijection on 64-bit words."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


_state = int.from_bytes(os.urandom(8))
_advancing = threading.RLock()


def _renew_lock() -> None:
    """A fork must not wait for the lock: an atomic update takes it while holding the graph's."""
    global _advancing
    _advancing = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def seed(n: int) -> None:
    """Restarts the random stream. Without a call to this, each process starts from the system's entropy."""
    set_state(_mix(operator.index(n) & _MASK))


def get_state() -> int:
    """The stream's position, for `set_state` to return to."""
    return _state


def set_state(state: int) -> None:
    global _state
    _state = operator.index(state) & _MASK


def next_key() -> Value:
    global _state
    if trace := current_trace():
        trace.draws.append(new_value(NUMBER_KINDS[int]))
        return trace.draws[-1]
    with _advancing:
        _state = state = _state + _GOLDEN & _MASK
    return new_value(NUMBER_KINDS[int], _mix(state) - (1 << 63))
