"""Sizes that are known only when a Program runs: a group's row count, or the total length of its examples.

Users' shapes are plain ints. A Length stands in a shape only in the Programs that batching makes, so that one
compiled plan serves every row count. It does an int's exact arithmetic, and refuses division that is not exact.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Symbol(NamedTuple):
    number: int  # its place among a run's lengths
    typical: int  # what to tune for


Monomial = tuple[Symbol, ...]


def terms_of(size: Any) -> Mapping[Monomial, int]:
    return size.terms if type(size) is Length else {(): size} if size else {}


def _from_terms(terms: Mapping[Monomial, int]) -> Any:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Length(kept) if any(kept) else kept.get((), 0)


class Length:
    """A polynomial in Symbols, each at least 1. `<` and `>` compare typical values, so they may only guide tuning."""

    __slots__ = ("_hash", "terms", "typical")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.typical = sum(factor * math.prod(x.typical for x in monomial) for monomial, factor in terms.items())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Length and self.terms == other.terms

    def __add__(self, other: Any) -> Any:
        theirs = terms_of(other)
        return _from_terms({key: self.terms.get(key, 0) + theirs.get(key, 0) for key in (*self.terms, *theirs)})

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other == 1:
            return self
        product: dict[Monomial, int] = {}
        for mine, a in self.terms.items():
            for theirs, b in terms_of(other).items():
                key = tuple(sorted(mine + theirs))
                product[key] = product.get(key, 0) + a * b
        return _from_terms(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self.typical >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _quotient(self, divisor: Any) -> Any:
        if len(terms_of(divisor)) != 1:
            return 1 if self == divisor else None
        ((symbols, factor),) = terms_of(divisor).items()
        quotient = {}
        for monomial, mine in self.terms.items():
            rest = list(monomial)
            for symbol in symbols:
                if symbol not in rest:
                    return None
                rest.remove(symbol)
            if mine % factor:
                return None
            quotient[tuple(rest)] = mine // factor
        return _from_terms(quotient)

    def __floordiv__(self, divisor: Any) -> Any:
        if (quotient := self._quotient(divisor)) is None:
            raise ArithmeticError(f"{self} is not always a multiple of {divisor}")
        return quotient

    def __mod__(self, divisor: Any) -> Any:
        """Only whether it is 0 has a meaning."""
        return self if self._quotient(divisor) is None else 0

    def __rmod__(self, dividend: int) -> int:
        return dividend

    def __lt__(self, other: Any) -> bool:
        return self.typical < typical(other)

    def __le__(self, other: Any) -> bool:
        return self.typical <= typical(other)

    def __gt__(self, other: Any) -> bool:
        return self.typical > typical(other)

    def __ge__(self, other: Any) -> bool:
        return self.typical >= typical(other)

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join([str(factor)] * (factor != 1 or not monomial) + [f"n{x.number}" for x in monomial])

        return "+".join(term(*each) for each in self.terms.items())


_SIZE_CLASSES = (16, 128, 1024)


def length(number: int, near: Any) -> int:
    """The run's length `number`, to be tuned for sizes like `near`. It is typed as the int that it stands for."""
    size_class = next((each for each in _SIZE_CLASSES if typical(near) <= 3 * each), _SIZE_CLASSES[-1])
    found: int = _from_terms({(Symbol(number, size_class),): 1})
    return found


def is_fixed(size: Any) -> bool:
    return type(size) is not Length


def typical(size: Any) -> int:
    found: int = size.typical if type(size) is Length else size
    return found


def evaluated(size: Any, lengths: Sequence[int]) -> int:
    return sum(factor * math.prod(lengths[x.number] for x in key) for key, factor in terms_of(size).items())


def always_fits(size: int, room: int) -> bool:
    return all(factor >= 0 for factor in terms_of(room - size).values())


def upper_bound(*sizes: int) -> int:
    """At least each of `sizes`, whatever the lengths are."""
    bound: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, factor in terms_of(size).items():
            bound[monomial] = max(bound.get(monomial, 0), factor)
    found: int = _from_terms(bound)
    return found


def padded(size: int, multiple: int) -> int:
    """A multiple of `multiple` that is at least `size`; for an int, the least."""
    found: int = _from_terms({key: factor + -factor % multiple for key, factor in terms_of(size).items()})
    return found
