"""The base classes of language models and their configurations."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import tabane as tb
from tabane import Tensor, nn
from tabane.models.cache import Pass
from tabane.models.model import HubFields, Model, UnsupportedError
from tabane.nn import functional as F

SIZES = {
    "tiny": {"layers": 2, "heads": 2, "width": 32, "context": 32},
    "small": {"layers": 4, "heads": 4, "width": 128, "context": 64},
    "medium": {"layers": 6, "heads": 6, "width": 384, "context": 256},
    "large": {"layers": 12, "heads": 12, "width": 768, "context": 1024},
}
_MANY_LOGITS = 2**22  # beyond it, the loss is taken without holding them all


@dataclass(frozen=True)
class LanguageConfig:
    vocabulary: int
    _: KW_ONLY
    layers: int
    width: int
    context: int | None = None  # the most tokens that the model sees at once, if there is a limit
    tied: bool = True  # whether the output layer's weight is the embedding's
    z_loss: float = 0.0  # the coefficient of each token's squared logsumexp in the loss

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool) and name != "padding_id":
                is_size = typing.get_type_hints(type(self))[name] is not float and not name.endswith("_offset")
                self._require(is_size <= value < math.inf, f"{name} must be {int(is_size)} or more, got {value}")

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}'s {rule}.")

    def _require_multiple(self, name: str, of: str) -> None:
        whole, part = getattr(self, name), getattr(self, of)
        self._require(not whole % part, f"{name} must be a multiple of its {of}, got {whole} and {part}")

    @classmethod
    def preset(cls, size: str, vocabulary: int, **changes: Any) -> Self:
        """One of the `SIZES`, with any fields changed."""
        if size not in SIZES:
            raise ValueError(f"there is no size {size!r}; the sizes are {', '.join(SIZES)}.")
        return cls(vocabulary, **cls._sized(**SIZES[size]) | changes)

    @classmethod
    def _sized(cls, **sizes: int) -> dict[str, Any]:
        """A preset's fields."""
        return sizes


class LanguageModel(Model):
    """Token ids (..., length) to the logits of each next token (..., length, vocabulary).

    A subclass defines `features`. One that transformers has describes its config.json in the tables below.
    """

    config: LanguageConfig
    lm_head: nn.Linear
    hub_names: ClassVar[Mapping[str, tuple[str, Any]]] = {}  # our fields, each with its name and default there
    hub_fixed: ClassVar[Mapping[str, Sequence[Any]]] = {}  # their fields that must have one of a few values
    hub_ignored: ClassVar[tuple[str, ...]] = ()
    hub_converted: ClassVar[tuple[str, ...]] = ()  # our fields that the subclass saves in some other way

    def features(self, ids: Tensor, run: Pass) -> Tensor:
        """The output layer's input, (..., length, width)."""
        raise NotImplementedError

    def forward(self, ids: Any, **inputs: Any) -> Tensor:
        return self.logits(self._read(ids, **inputs)[0])

    def logits(self, features: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(features)
        return logits

    def loss(self, ids: Any, targets: Any, **inputs: Any) -> Tensor:
        """What training minimizes: the mean cross-entropy, with the z-loss and the routers' losses, if any.

        `targets` has the shape of `ids`, and holds the token that follows each, or -100 for none.
        """
        features, run = self._read(ids, **inputs)
        loss = self._cross_entropy(features, targets, "mean", self.config.z_loss)
        return loss + self._routing_loss(run.routings) if run.routings else loss

    def cross_entropy(self, ids: Any, targets: Any, *, reduction: str = "mean", **inputs: Any) -> Tensor:
        """The loss in nats without the auxiliary terms, for evaluation."""
        return self._cross_entropy(self._read(ids, **inputs)[0], targets, reduction, 0.0)

    def _read(self, ids: Any, **inputs: Any) -> tuple[Tensor, Pass]:
        if inputs:
            raise TypeError(
                f"this {type(self).__name__} takes only ids, and got {', '.join(inputs)}. Padding at the end of a row "
                "needs no mask. For a loss, call model.loss(ids, targets), with -100 as the padding's targets."
            )
        ids = self._checked("ids", ids)
        run = Pass(tb.arange(ids.shape[-1], device=ids.device))
        return self.features(ids, run), run

    def _checked(self, name: str, given: Any) -> Tensor:
        ids, context = tb.asarray(given, device=self.lm_head.weight.device), self.config.context
        if not ids.ndim or not 0 < ids.shape[-1] <= (context or math.inf):
            lengths = f"from 1 to its context of {context}" if context else "of 1 or more"
            raise tb.ShapeError(
                f"this {type(self).__name__} needs {name} of shape (..., length) with a length {lengths}, "
                f"got {ids.shape}."
            )
        return ids

    def _cross_entropy(self, features: Tensor, targets: Any, reduction: str, z_loss: float) -> Tensor:
        count = (features.batch_size or 1) * math.prod(features.shape[:-1]) * self.config.vocabulary
        if count > _MANY_LOGITS or z_loss:
            return F.linear_cross_entropy(features, self.lm_head.weight, targets, reduction=reduction, z_loss=z_loss)
        return F.cross_entropy(self.logits(features), targets, reduction=reduction, axis=-1)

    def _routing_loss(self, routings: Sequence[F.Routing]) -> Tensor:
        raise NotImplementedError

    def _add_output_layer(self, embedding: nn.Embedding, std: float = 0.02) -> None:
        self.lm_head = nn.Linear(self.config.width, self.config.vocabulary, bias=False)
        if self.config.tied:
            self.lm_head.weight = embedding.weight
        else:
            nn.init.normal_(self.lm_head.weight, std=std)

    @classmethod
    def config_class(cls) -> type[LanguageConfig]:
        found: type[LanguageConfig] = super().config_class()
        return found

    @classmethod
    def from_hub_config(cls, fields: HubFields) -> Self:
        if cls.hub_class is None:
            return super().from_hub_config(fields)
        return cls(cls.config_class()(**cls._settings_from(fields)))

    @classmethod
    def _settings_from(cls, fields: HubFields) -> dict[str, Any]:
        fields.ignore("initializer_range", *cls.hub_ignored)
        for name, supported in cls.hub_fixed.items():
            fields.require(name, *supported)
        kinds = typing.get_type_hints(cls.config_class())
        return {ours: fields.take(theirs, default, kinds[ours]) for ours, (theirs, default) in cls.hub_names.items()}

    def hub_config(self) -> dict[str, Any]:
        if self.hub_class is None:
            return super().hub_config()
        for field in dataclasses.fields(self.config):
            value = getattr(self.config, field.name)
            if field.name not in (*self.hub_names, *self.hub_converted) and value != field.default:
                raise UnsupportedError(
                    f"transformers' {self.hub_class} has nothing like {field.name}={value}, and would load another "
                    "model; save this one with tb.save(path, model.state_dict())."
                )
        return {theirs: getattr(self.config, ours) for ours, (theirs, _) in self.hub_names.items()}


def hub_names(tied: bool, **others: tuple[str, Any]) -> dict[str, tuple[str, Any]]:
    """The fields that nearly all of transformers' language models have, and `others`.

    transformers passes over `z_loss`, which changes no logit.
    """
    required = {"vocabulary": "vocab_size", "layers": "num_hidden_layers", "width": "hidden_size"}
    shared = {ours: (theirs, dataclasses.MISSING) for ours, theirs in required.items()}
    return {**shared, "tied": ("tie_word_embeddings", tied), "z_loss": ("z_loss", 0.0), **others}


@contextlib.contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Turns dropout off for a block, in just these modules."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
