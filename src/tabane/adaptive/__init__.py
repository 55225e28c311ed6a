"""Content-aware training: policies that watch a run and drop the work that it does not need. See docs/adaptive.md."""

from tabane.adaptive.policy import Decision, Policy

__all__ = ["Decision", "Policy"]
