"""The Trainer for a model that predicts the next token, and reading its model back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

import tabane as tb
from tabane import parallel
from tabane.adaptive import GradientSkip, Policy, RelaxedSync
from tabane.data import DataLoader, Vocabulary
from tabane.data.lines import FilePath
from tabane.models import LanguageConfig, LanguageModel, Tokenizer
from tabane.parallel import Layout
from tabane.parallel.checkpoints import own_state
from tabane.train.agreement import together
from tabane.train.checkpoint import Checkpoint, peaks
from tabane.train.language.layouts import layout_for
from tabane.train.language.origin import Preset, Pretrained, TrainedWeights, origin_of, start_from
from tabane.train.language.own_tokenizer import OwnTokenizer
from tabane.train.language.recipe import Recipe
from tabane.train.language.texts import Texts
from tabane.train.metrics import Metrics, diverged
from tabane.train.replicas import Replicas
from tabane.train.trainer import Callback, Trainer

_LARGEST_WEIGHT = 1e18  # beyond it a norm's variance overflows, and the loss is finite but meaningless


class LanguageTrainer(Trainer):
    """The recipe's seed decides the initial weights, the batches and dropout, on any number of ranks.

    Args:
        layout: of the ranks, or "auto" for the planner's choice. Without one, this process trains alone.
        relaxed_sync: whether to go on without ranks that are slow.
    """

    model: LanguageModel

    def __init__(
        self,
        origin: Preset | LanguageConfig | Pretrained,
        texts: Texts,
        recipe: Recipe,
        *,
        layout: str | Layout | None = None,
        relaxed_sync: bool = False,
        evaluate_every: int | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        own = OwnTokenizer()
        if not isinstance(origin, Pretrained):
            own, size = texts.own_tokenizer()
            origin = origin.config(size) if isinstance(origin, Preset) else origin
            if origin.vocabulary != size:
                raise ValueError(f"{texts.name} needs a vocabulary of {size}, and the model's is {origin.vocabulary}.")
        tb.seed(recipe.seed)
        model, pretrained, model_settings = start_from(origin)
        self.recipe, self.tokenizer = recipe, pretrained or own.build(texts.name)
        self.window = _window(recipe.window, model.config.context, texts.usual_window, pretrained is not None)
        self.examples = examples = texts.examples(self.window, pretrained)
        self.layout = Layout() if layout is None else layout_for(layout, model.config, recipe, self.window)
        if self.layout.ranks > 1:
            parallel.shard(model, self.layout)
        # Each rank reads its whole part of a step and cuts that, so that the steps are the same on every layout.
        part, has_a_batch = recipe.batch // self.layout.dp, len(examples.training) >= recipe.batch
        reading: dict[str, Any] = {"collate_fn": examples.collate_fn, "num_workers": examples.workers}
        own_part: dict[str, Any] = {"rank": Replicas(model).rank, "world_size": self.layout.dp, **reading}
        optimizer = recipe.optimizer_for(model.train())
        policies: list[Policy] = [GradientSkip(model, optimizer, recipe.steps)] if recipe.gradient_skip else []
        policies += [RelaxedSync(model)] if relaxed_sync else []
        super().__init__(
            model,
            model.loss,
            optimizer,
            DataLoader(examples.training, part, shuffle=True, drop_last=has_a_batch, seed=recipe.seed, **own_part),
            schedule=recipe.schedule_for(optimizer),
            max_grad_norm=recipe.max_grad_norm,
            precision=recipe.precision,
            policies=policies,
            validation=DataLoader(examples.validation, part // recipe.accumulate, **reading),
            validation_fn=model.cross_entropy,
            evaluate_every=evaluate_every,
            callbacks=callbacks,
            parts={"model": TrainedWeights(model), "tokenizer": own},
        )
        self.settings = {"model": model_settings, "data": examples.identity, "recipe": asdict(recipe)}
        del self.settings["recipe"]["accumulate"]  # like the layout, it changes only the rounding

    def step(self, batches: Sequence[Any]) -> Metrics:
        pieces = [piece for batch in batches for piece in _cut(batch, self.recipe.accumulate)]
        tokens = self._replicas.gathered(sum(self.count(*piece) for piece in pieces), "the count of tokens")
        self._last_batch = pieces[-1]
        with tb.random.seeded(self.recipe.seed, self.steps_done):
            return super().step(pieces) | {"tokens": sum(tokens)}

    def check_health(self) -> None:
        """Raises if the last update did harm that its own loss, taken before it, could not show."""
        if not math.isfinite(loss := self.evaluate([self._last_batch])["loss"]):
            raise diverged(self.steps_done, "the loss after it", loss)
        weights = own_state(self.parts["model"], self._replicas.world.rank)
        with together(self._replicas.world, "checking the weights"):
            for name, peak in peaks({"model": weights}).items():
                if not peak < _LARGEST_WEIGHT:
                    raise diverged(self.steps_done, f"an element of {name}", peak)


def load_trained(folder: FilePath) -> tuple[LanguageModel, Tokenizer | Vocabulary]:
    """The model of a run, in eval mode, and its tokenizer. A pretrained origin must be as it was."""
    return trained_model(Checkpoint.load(folder), str(folder))[:2]


def trained_model(checkpoint: Checkpoint, folder: str) -> tuple[LanguageModel, Tokenizer | Vocabulary, bool]:
    """Those two, and whether the model started from new weights."""
    if not {"model", "recipe"} <= checkpoint.settings.keys() or "tokenizer" not in checkpoint.parts:
        raise tb.FormatError(f"`tabane train` did not write the run in {folder}; read it with Checkpoint.load.")
    saved = checkpoint.settings["model"]
    model, pretrained, settings = start_from(origin_of(saved))
    if settings.get("sha256") != saved.get("sha256"):
        raise ValueError(f"{saved['pretrained']} has changed since this run started from it; restore it.")
    TrainedWeights(model).load_state_dict(checkpoint.parts["model"])
    return model.eval(), pretrained or OwnTokenizer(**checkpoint.parts["tokenizer"]).build(folder), pretrained is None


def _cut(batch: Sequence[Any], count: int) -> list[tuple[Any, ...]]:
    """A data set that is smaller than the batch may give fewer pieces."""
    return list(zip(*(np.array_split(field, min(count, len(field))) for field in batch)))


def _window(given: int | None, context: int | None, usual: int, is_pretrained: bool) -> int:
    if given is None:
        return min(context or usual, usual) if is_pretrained else context or usual
    if not 0 < given <= (context or math.inf):
        raise ValueError(f"window must be positive and within the model's context of {context}, got {given}.")
    return given
