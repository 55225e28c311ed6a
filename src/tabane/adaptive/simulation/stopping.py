"""A learned stopping rule for iterative solvers."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from tabane.adaptive.simulation.calibrated import Calibrated, check_share
from tabane.adaptive.simulation.forecast import Forecast, decades_of, learn_forecast, level_of
from tabane.adaptive.simulation.history import INCREMENT, History, Probe, Solver, next_look, squared
from tabane.ir.types import Array

_CONVERGED = 1e-12  # the solver's own `rtol`, unless one is given


class _Stop(Exception):
    """SciPy's linear solvers ignore what a callback returns, so only an exception ends them."""


class StoppingRule(Calibrated):
    """Stops a solver when ‖x − solution‖ / ‖solution‖ is below what was asked for, judging by the solve's history.

    Args:
        reliability: the share of solves, of problems drawn like those given to `fit`, that meet the requested error.
        tightest: the least error that can be asked for.
        seed: for training. No other random stream is used.
    """

    name = "stopping rule"

    def __init__(self, reliability: float = 0.99, tightest: float = 1e-6, seed: int = 0) -> None:
        super().__init__(reliability, seed)
        check_share("tightest", tightest)
        self.tightest = tightest
        self._forecast: Forecast | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"tightest": self.tightest}

    def record(self, solver: Solver, A: Any, b: Any, *, solution: Any = None, **options: Any) -> History:
        """Solves a sample problem to convergence, unless its `solution` is given, and again to measure the errors.

        Args:
            solver: called as SciPy's are, `solver(A, b, rtol=, callback=, **options)`, and returning `(x, info)`.
        """
        options = {"rtol": _CONVERGED} | options
        if solution is None:
            solution, info = solver(A, b, callback=lambda *_: None, **options)
            if info:
                raise ValueError(f"the solver did not converge (info={info}); pass a larger maxiter or rtol.")
        probe, errors, exact = Probe(), list[float](), np.ravel(solution)
        size = squared(exact)

        def measure(x: Any, residual: Any = None) -> None:
            probe.see(x, residual)
            errors.append(math.sqrt(squared(np.ravel(x) - exact) / size))
            if errors[-1] < self.tightest / 10:
                raise _Stop

        with contextlib.suppress(_Stop):
            solver(A, b, callback=measure, **options)
        if errors and not errors[-1] <= self.tightest:
            raise ValueError(
                f"the solve ended at the error {errors[-1]:.2g}, above tightest={self.tightest:g}; "
                "check the solution, lower rtol or raise tightest."
            )
        return History(np.array(probe.looks), np.maximum.accumulate(errors[::-1])[::-1], probe.has_residuals)

    def fit(self, histories: Iterable[History]) -> Self:
        """Trains on two thirds of the recorded solves, and calibrates on the rest."""
        solves = [history for history in histories if len(history.errors)]
        if len(solves) < 3 * self._fewest_held_out:
            raise ValueError(
                f"the reliability {self.reliability} takes {3 * self._fewest_held_out} solves to learn and prove, "
                f"got {len(solves)}; record more, or lower it."
            )
        if len({history.has_residuals for history in solves}) > 1:
            raise ValueError("only some of these solves have residuals; record them all with the same solver.")
        if not all(history.errors[-1] <= self.tightest for history in solves):
            raise ValueError(f"some of these solves end above tightest={self.tightest:g}; record them with this rule.")
        solves = [solves[i] for i in self._rng.permutation(len(solves))]
        held = len(solves) // 3
        self._forecast = learn_forecast(solves[held:], solves[:held], self.tightest, self.reliability, self._rng)
        self._decide("rule", "fitted", f"{len(solves) - held} solves trained it and {held} others calibrated it")
        return self

    def watch(self, error: float) -> Watch:
        """For one solve, which is to reach this relative error."""
        check_share("error", error)
        if self._forecast is None:
            raise RuntimeError("this stopping rule has learned nothing yet; call fit() or load_state_dict() first.")
        return Watch(self._forecast, error, self._conclude)

    def solve(self, solver: Solver, A: Any, b: Any, *, error: float, **options: Any) -> tuple[Any, int]:
        """`(x, info)`, as from the solver. If the rule does not stop it, it runs on to `rtol`, by default 1e-12."""
        with self.watch(error) as watch:
            return solver(A, b, callback=watch, **{"rtol": _CONVERGED} | options)
        return watch.solution, 0

    def _conclude(self, subject: str, action: str, reason: str) -> None:
        with self.step():
            self._decide(subject, action, reason)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"forecast": self._forecast}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._forecast = state["forecast"] and Forecast.restored(state["forecast"])


class Watch:
    """Ask `reached` after each iteration of your own loop, or make it the callback of a solver run under `with`.

    Attributes:
        solution: the iterate at which the rule stopped the solve; None if it did not.
    """

    def __init__(self, forecast: Forecast, error: float, conclude: Callable[[str, str, str], None]) -> None:
        self.solution: Array | None = None
        self._forecast, self._error, self._conclude = forecast, error, conclude
        self._probe, self._level = Probe(), level_of(error)
        self._goal, self._stop_at = decades_of(self._level), math.inf
        self._undecided, self._entered = True, False
        if self._level >= len(forecast.margins):
            reason = f"the error {error:g} is tighter than any that the rule was calibrated for"
            warnings.warn(f"{reason}, so the solver's own tolerance decides; lower `tightest`.", stacklevel=3)
            self._decide("left to the solver", reason)

    @property
    def iterations(self) -> int:
        return self._probe.iteration

    def reached(self, x: Any, residual: Any = None) -> bool:
        """Whether to stop at this iterate. Give the residual, or its norm, if the recorded solves did."""
        if not self._undecided:
            self._probe.iteration += 1
            return self.solution is not None
        if self._probe.see(x, residual):
            self._plan()
        if self._probe.iteration < self._stop_at:
            return False
        self.solution = np.array(x)
        self._decide("stopped", f"the bound on its error has fallen below {self._error:g}")
        return True

    def _plan(self) -> None:
        """Finds where the bound meets the goal, if that is before the next look."""
        forecast, probe = self._forecast, self._probe
        if probe.has_residuals != forecast.has_residuals:
            learned = "with" if forecast.has_residuals else "without"
            raise ValueError(f"this rule was learned {learned} residuals; use it with the solver that was recorded.")
        if probe.looks[-1][INCREMENT] + forecast.least_ratio > self._goal:
            return
        if (bounds := forecast.bounds(np.array(probe.looks), self._level)) is None:
            self._decide("left to the solver", "its history is unlike those that were learned")
            return
        now, then = bounds
        if now < self._goal:
            self._stop_at = probe.iteration
        elif then < self._goal:
            stride = next_look(probe.iteration) - probe.iteration
            crossing = probe.iteration + math.floor(stride * (now - self._goal) / (now - then)) + 1
            if crossing < probe.iteration + stride:
                self._stop_at = crossing

    def _decide(self, action: str, reason: str) -> None:
        self._undecided = False
        self._conclude(f"solve at iteration {self.iterations}", action, reason)

    def __call__(self, x: Any, residual: Any = None) -> None:
        if not self._entered:
            raise RuntimeError("a callback can only end its solver from inside `with rule.watch(error) as watch:`.")
        if self.reached(x, residual):
            raise _Stop(self)

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> bool:
        self._entered = False
        if self._undecided and raised is None:
            self._decide("left to the solver", "it ended before the rule was sure")
        return isinstance(raised, _Stop) and raised.args == (self,)
