"""The layout of a language model's run."""

from __future__ import annotations

from tabane import parallel
from tabane.models import LanguageConfig
from tabane.parallel import Layout
from tabane.parallel.planner import best_layout
from tabane.train.language.recipe import Recipe


def layout_for(given: str | Layout, config: LanguageConfig, recipe: Recipe, window: int) -> Layout:
    """The layout on this job's ranks. Raises with the arithmetic if the recipe's batch does not fit it."""
    ranks = parallel.init().size
    if given != "auto":
        layout = (Layout.parse(given) if isinstance(given, str) else given).fitted(ranks)
    elif recipe.optimizer == "muon":  # it needs whole matrices
        layout = Layout(dp=ranks)
    else:
        layout = best_layout(config, recipe.batch, window, ranks, accumulate=recipe.accumulate)
    if recipe.batch % (pieces := recipe.accumulate * layout.dp):
        raise ValueError(
            f"the batch must be a multiple of accumulate × dp = {recipe.accumulate} × {layout.dp} = {pieces}, "
            f"got {recipe.batch}. Change it, or the layout."
        )
    return layout
