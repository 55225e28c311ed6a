"""Content-aware training: policies that watch a run and drop the work that it does not need. See docs/adaptive.md."""

from tabane.adaptive.gradient_skip import GradientSkip
from tabane.adaptive.policy import Decision, Policy
from tabane.adaptive.pruning import ChannelGroup, Channels, Pruning, load_pruned, save_pruned
from tabane.adaptive.relaxed import RelaxedSync
from tabane.adaptive.simulation import StoppingRule, Surrogate, with_residuals
from tabane.adaptive.widths import AutoPrecision

__all__ = [
    "AutoPrecision",
    "ChannelGroup",
    "Channels",
    "Decision",
    "GradientSkip",
    "Policy",
    "Pruning",
    "RelaxedSync",
    "StoppingRule",
    "Surrogate",
    "load_pruned",
    "save_pruned",
    "with_residuals",
]
