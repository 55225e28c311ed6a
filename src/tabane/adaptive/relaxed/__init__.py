"""Relaxed synchronization: training goes on without the ranks that are slow. See docs/stragglers.md."""

from tabane.adaptive.relaxed.policy import RelaxedSync

__all__ = ["RelaxedSync"]
