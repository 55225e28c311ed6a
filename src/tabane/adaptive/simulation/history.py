"""What is measured of a running solver, and the features that are made from it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tabane.ir.types import Array

Solver = Callable[..., tuple[Any, int]]  # like SciPy's: (A, b, *, rtol, callback, ...) -> (x, info)

INCREMENT = 0  # the column of a look that errors are predicted relative to
_TRENDS = 3  # how many of the first columns have their past among the features
_LAGS = np.array([1, 2, 3, 4, 6, 9, 13])


class History(NamedTuple):
    """One solve, as `StoppingRule.record` gives it."""

    looks: Array
    errors: Array  # after each iteration, the largest relative error from there on
    has_residuals: bool


def next_look(iteration: int) -> int:
    """Looks are sparse, to be cheap, and thin out, so that a fixed number of them spans much of a long solve."""
    return iteration + max(6, iteration // 16)


def squared(x: Array) -> float:
    return float(np.vdot(x, x).real) + sys.float_info.min  # never 0, so that it divides and has a logarithm


class Probe:
    """Keeps a few numbers for each look, none of which depends on the problem's units, and two vectors."""

    def __init__(self) -> None:
        self.iteration = 0
        self.looks: list[tuple[float, ...]] = []
        self.has_residuals = False
        self._due = 1

    def see(self, x: Any, residual: Any) -> bool:
        """Counts an iteration, and tells whether it was a look."""
        self.iteration += 1
        if self.iteration < self._due:
            return False
        self._due = next_look(self.iteration)
        x = np.array(x)  # solvers overwrite theirs
        size, left = squared(x), 1.0 if residual is None else squared(np.asarray(residual))
        if self.iteration == 1:
            if not x.ndim:
                raise TypeError("a stopping rule needs the iterate, got one number; give gmres callback_type='x'.")
            self.has_residuals, self._first_left = residual is not None, left
            self._x, self._size, self._step, self._length = x, size, x, size
            return False
        step = x - self._x
        length = squared(step)
        # Increments that keep their direction are the sign of a slow mode, whose error the residual understates.
        turn = float(np.vdot(step, self._step).real) / math.sqrt(length) / math.sqrt(self._length)
        outwards = (size - self._size + length) / 2 / math.sqrt(length) / math.sqrt(size)
        increment, fall = (math.log10(length) - math.log10(size)) / 2, math.log10(left) - math.log10(self._first_left)
        self.looks.append((increment, fall / 2, turn, outwards, math.log10(self.iteration), math.log10(x.size)))
        self._x, self._size, self._step, self._length = x, size, step, length
        return True


def features(looks: Array, rows: Array) -> Array:
    """For each of the rows, its look and how some earlier ones differ from it."""
    now = looks[rows]
    past = looks[np.maximum(rows[:, None] - _LAGS, 0), :_TRENDS] - now[:, None, :_TRENDS]
    return np.concatenate([now, past.reshape(len(rows), -1)], axis=1)


def with_residuals(solver: Solver) -> Solver:
    """Makes SciPy's `cg` call `callback(x, residual)`, at no further product with the matrix.

    SciPy gives its callback only the iterate, but it gives the preconditioner the residual.
    """

    def solve(A: Any, b: Any, *, callback: Callable[[Any, Any], object], M: Any = None, **options: Any) -> Any:
        residual = None

        def precondition(vector: Array) -> Any:
            nonlocal residual
            residual = vector
            return vector if M is None else M @ vector

        tap = SimpleNamespace(shape=A.shape, dtype=A.dtype, matvec=precondition)
        return solver(A, b, M=tap, callback=lambda x: callback(x, residual), **options)

    return solve
