"""The training loop for a model that predicts the next token."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

import tabane as tb
from tabane import Tensor, nn, optim
from tabane.data import Batch, Corpus, all_windows, random_windows
from tabane.ir.types import Array
from tabane.models import LanguageConfig, Tokenizer
from tabane.models.language import evaluating
from tabane.tensors.trees import leaves
from tabane.train.origin import Pretrained, load_trained_weights, start_from, trained_weights

_LARGEST_WEIGHT = 1e18  # beyond it a norm's variance overflows, and the loss is finite but meaningless
WINDOW = 128  # for a model that is pretrained, or whose context has no limit


@dataclass(frozen=True)
class Recipe:
    """AdamW with a linear warm-up and a cosine decay. Only matrices have weight decay, and not Mamba's rates."""

    steps: int = 1200
    batch: int = 12
    lr: float = 1e-3
    seed: int = 0
    warmup: int = 100  # steps, but never more than a tenth of the run
    final_lr_ratio: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    window: int | None = None  # tokens in each example; by default a new model's context, or else WINDOW
    precision: Literal["float32", "bfloat16"] = "float32"  # of the matrix products

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "lr"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {getattr(self, name)}.")
        if self.seed < 0:
            raise ValueError(f"seed must be 0 or more, got {self.seed}.")
        if self.precision not in ("float32", "bfloat16"):
            raise ValueError(f"precision must be float32 or bfloat16, got {self.precision!r}.")

    def lr_at(self, step: int) -> float:
        """The learning rate of a step, counted from 1."""
        warmup = min(self.warmup, self.steps // 10)
        if step <= warmup:
            return self.lr * step / warmup
        remaining = (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2
        return self.lr * (self.final_lr_ratio + (1 - self.final_lr_ratio) * remaining)


class Step(NamedTuple):
    step: int
    loss: float
    lr: float
    grad_norm: float  # before clipping


class Trainer:
    """Trains a language model on a corpus. The recipe's seed decides the initial weights, the batches and dropout."""

    def __init__(self, origin: LanguageConfig | Pretrained, corpus: Corpus, recipe: Recipe) -> None:
        self.corpus, self.recipe = corpus, recipe
        tb.seed(recipe.seed)
        self.model, tokenizer, self.model_settings = start_from(origin)
        self.tokenizer = tokenizer or corpus.vocabulary
        self.window = _window(recipe, self.model.train().config.context, tokenizer is not None)
        self.training_tokens, self.validation_tokens = _split(corpus, tokenizer, self.window)
        decays = {p: p.ndim >= 2 and not name.endswith("A_log") for name, p in self.model.named_parameters()}
        self.parameters = [p for p in decays if p.requires_grad]
        groups = [
            {"params": [p for p in self.parameters if decays[p]], "weight_decay": recipe.weight_decay},
            {"params": [p for p in self.parameters if not decays[p]], "weight_decay": 0.0},
        ]
        self.optimizer = optim.AdamW(groups, lr=recipe.lr, betas=recipe.betas)
        self.steps_done = 0

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.recipe.steps

    def step(self) -> Step:
        """Trains on the next batch. Raises FloatingPointError if the loss or its gradient is not finite."""
        lr = self.recipe.lr_at(self.steps_done + 1)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        tb.seed(hash((self.recipe.seed, self.steps_done)))  # so that a resumed run drops the same units
        with tb.autocast(enabled=self.recipe.precision == "bfloat16"):
            loss = self.model.loss(*self._next_batch())
        self.optimizer.zero_grad()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.parameters, self.recipe.max_grad_norm)
        self.optimizer.step()
        self.steps_done += 1
        result = Step(self.steps_done, loss.item(), lr, grad_norm.item())
        self._require_finite("the loss", result.loss)
        self._require_finite("the gradient's norm", result.grad_norm)
        return result

    @tb.no_grad()
    def validation_loss(self) -> float:
        """The mean loss, in nats, over every token of the validation text."""
        batches = all_windows(self.validation_tokens, self.recipe.batch, self.window)
        return math.fsum(self._total_loss(batch) for batch in batches) / (len(self.validation_tokens) - 1)

    @tb.no_grad()
    def check_health(self) -> None:
        """Raises FloatingPointError if the last update did harm that its own loss, taken before it, could not show."""
        self._require_finite("the next batch's loss", self._total_loss(self._next_batch()))
        for x in leaves(self.state_dict()):
            if isinstance(x, Tensor) and not (peak := np.abs(np.asarray(x)).max()) < _LARGEST_WEIGHT:
                raise self._diverged("a weight or its optimizer state", peak)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps_done, "model": trained_weights(self.model), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_trained_weights(self.model, state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps_done = state["step"]

    def _next_batch(self) -> Batch:
        rng = np.random.default_rng([self.steps_done, self.recipe.seed])  # so that resuming needs only the step
        return random_windows(self.training_tokens, self.recipe.batch, self.window, rng)

    def _total_loss(self, batch: Batch) -> float:
        with evaluating(list(self.model.modules())):
            return float(self.model.cross_entropy(*batch, reduction="sum"))

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise self._diverged(what, value)

    def _diverged(self, what: str, value: float) -> FloatingPointError:
        return FloatingPointError(f"training diverged at step {self.steps_done}: {what} is {value:.3g}")


def _window(recipe: Recipe, context: int | None, is_pretrained: bool) -> int:
    if recipe.window is None:
        return min(context or WINDOW, WINDOW) if is_pretrained else context or WINDOW
    if not 0 < recipe.window <= (context or math.inf):
        raise ValueError(f"window must be positive and within the model's context of {context}, got {recipe.window}.")
    return recipe.window


def _split(corpus: Corpus, tokenizer: Tokenizer | None, window: int) -> tuple[Array, Array]:
    """The same text is held out, whatever the tokenizer."""
    parts = corpus.split(window)
    if tokenizer is None:
        return parts
    training, validation = (np.array(tokenizer.encode(corpus.vocabulary.decode(part))) for part in parts)
    if len(training) <= window or len(validation) < 2:
        raise ValueError(
            f"{corpus.name} is too short: it has {len(training)} tokens for training and {len(validation)} for "
            f"validation, and needs {window + 1} and 2; give more text, or a smaller window."
        )
    return training, validation
