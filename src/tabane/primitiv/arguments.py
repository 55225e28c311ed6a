"""Checks of arguments. As in primitiv, a wrong type is a TypeError and a wrong value a RuntimeError."""

from __future__ import annotations

from typing import Any, Never, TypeVar

import numpy as np

_T = TypeVar("_T")
INTEGERS = (int, np.integer)
REALS = (float, int, np.floating, np.integer)
SEQUENCES = (list, tuple, range, np.ndarray)


class Uncopyable:
    __slots__ = ()

    def __copy__(self, *memo: object) -> Never:
        raise NotImplementedError(f"a {type(self).__name__} does not support copy() or deepcopy().")

    __deepcopy__ = __copy__


def wrong_type(caller: str, wanted: str, got: object) -> TypeError:
    return TypeError(f"{caller} needs {wanted}, got {type(got).__name__}.")


def instance(caller: str, x: object, cls: type[_T]) -> _T:
    if not isinstance(x, cls):
        raise wrong_type(caller, f"{'an' if cls.__name__[0] in 'AEIOU' else 'a'} {cls.__name__}", x)
    return x


def real(caller: str, x: object) -> float:
    if not isinstance(x, REALS):
        raise wrong_type(caller, "a number", x)
    return float(x)


def single(caller: str, x: object) -> float:
    """A number rounded to float32, as files store it, so that a resumed run has the same settings."""
    with np.errstate(over="ignore"):
        return float(np.float32(real(caller, x)))


def unsigned(caller: str, x: object) -> int:
    if not isinstance(x, INTEGERS):
        raise wrong_type(caller, "an integer", x)
    if not 0 <= (number := int(x)) < 1 << 32:
        raise RuntimeError(f"{caller} needs an integer from 0 to 2**32 - 1, got {number}.")
    return number


def unsigned_list(caller: str, items: Any) -> list[int]:
    if not isinstance(items, SEQUENCES):
        raise wrong_type(caller, "a list of integers", items)
    return [unsigned(caller, x) for x in items]
