"""Hashes of a text's runs of characters, which stand in for words in every script."""

from __future__ import annotations

import numpy as np

from tabane.ir.types import Array

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def folded(text: str) -> str:
    """The text as it is compared: without case, and with each run of white space as one space."""
    return " ".join(text.casefold().split())


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def mixed(values: Array) -> Array:
    """A permutation of the uint64s in which every bit depends on every other."""
    for _ in range(2):
        values = values * _ODD
        values ^= values >> _HALF
    return values


def shingles(text: str, width: int) -> Array:
    """A uint64 for each run of `width` characters, which is a power of two."""
    hashes: Array = mixed(code_points(text).astype(np.uint64))
    span = 1
    while span < width:
        hashes = mixed(hashes[:-span]) + hashes[span:]
        span *= 2
    return hashes
