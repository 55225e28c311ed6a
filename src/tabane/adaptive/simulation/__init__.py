"""Learned shortcuts for simulations: when to stop a solver, and when not to call it. See docs/simulations.md."""

from tabane.adaptive.simulation.history import with_residuals
from tabane.adaptive.simulation.stopping import StoppingRule
from tabane.adaptive.simulation.surrogate import Surrogate

__all__ = ["StoppingRule", "Surrogate", "with_residuals"]
