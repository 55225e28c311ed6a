"""The indexes that find copies. They hold hashes and no text, and are all that grows with a corpus."""

from __future__ import annotations

import hashlib
from array import array

import numpy as np

from tabane.data.corpus.shingles import folded, mixed, shingles
from tabane.ir.types import Array

SHINGLE = 8  # characters
_HASHES = 128
_BLOCK = 1024  # shingles at a time, which keeps their hashes in the cache
_MULTIPLIERS, _OFFSETS = mixed(np.arange(1, 2 * _HASHES + 1, dtype=np.uint64)).astype(np.uint32).reshape(2, _HASHES, 1)


class _Table:
    """From 64-bit hashes to positive numbers, or 0 for none. A slot takes 12 bytes, a fraction of a dict's entry."""

    def __init__(self) -> None:
        self._used = 0
        self._allocate(1024)

    def __getitem__(self, key: int) -> int:
        return self._values[self._slot(key)]

    def __setitem__(self, key: int, value: int) -> None:
        slot = self._slot(key)
        self._used += not self._values[slot]
        self._keys[slot], self._values[slot] = key, value
        if self._used * 3 > len(self._keys) * 2:
            self._grow()

    def _slot(self, key: int) -> int:
        keys, values, mask = self._keys, self._values, len(self._keys) - 1
        slot = key & mask
        while values[slot] and keys[slot] != key:
            slot = (slot + 1) & mask
        return slot

    def _allocate(self, slots: int) -> None:
        self._keys, self._values = array("Q", [0]) * slots, array("I", [0]) * slots

    def _grow(self) -> None:
        entries = zip(self._keys, self._values)
        self._allocate(2 * len(self._keys))
        for key, value in entries:
            if value:
                slot = self._slot(key)
                self._keys[slot], self._values[slot] = key, value


class Copies:
    """Counts the exact copies of texts."""

    def __init__(self) -> None:
        self._counts = _Table()

    def add(self, text: str) -> int:
        """How many copies of it came before."""
        key = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
        count = self._counts[key]
        self._counts[key] = min(count + 1, 1 << 31)
        return count


class NearCopies:
    """Finds texts whose sets of shingles have a Jaccard similarity of `threshold` or more, by MinHash.

    A signature is cut into bands, and a text is compared only with the first text to have had each of its bands. So
    the work for one text is bounded, however many others resemble it.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        # The longest bands that bring together nine in ten of the pairs at the threshold.
        self._rows = max(rows for rows in range(1, 17) if (1 - threshold**rows) ** (_HASHES // rows) <= 0.1)
        self._weights = mixed(np.arange(1, _HASHES // self._rows * self._rows + 1, dtype=np.uint64)) | np.uint64(1)
        self._owners = _Table()
        self._signatures = bytearray()  # a byte of each minimum is enough to tell whether two are equal

    def add(self, text: str) -> bool:
        """Whether an earlier text is like it. If none is, it is remembered."""
        minima = signature(text)
        bands = mixed((minima[: len(self._weights)] * self._weights).reshape(-1, self._rows).sum(axis=1)).tolist()
        owners = [self._owners[band] for band in bands]
        brief = minima.astype(np.uint8)
        for owner in set(owners) - {0}:
            other = np.frombuffer(self._signatures[(owner - 1) * _HASHES : owner * _HASHES], np.uint8)
            if np.count_nonzero(brief == other) >= self._threshold * _HASHES:
                return True
        self._signatures += brief.tobytes()
        for band, owner in zip(bands, owners):
            if not owner:
                self._owners[band] = len(self._signatures) // _HASHES
        return False


def signature(text: str) -> Array:
    """Its least shingle under each of 128 permutations. The chance that two texts share one is their similarity."""
    hashes = mixed(shingles(folded(text).ljust(SHINGLE), SHINGLE)).astype(np.uint32)
    minima = np.full(_HASHES, np.iinfo(np.uint32).max, np.uint32)
    for start in range(0, len(hashes), _BLOCK):
        permuted = (_MULTIPLIERS | np.uint32(1)) * hashes[start : start + _BLOCK]
        permuted += _OFFSETS
        np.minimum(minima, permuted.min(axis=1), out=minima)
    return minima
