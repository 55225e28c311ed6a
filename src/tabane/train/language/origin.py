"""Where a run's model comes from: a configuration, for new weights, or a pretrained checkpoint."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tabane as tb
from tabane import Tensor, models
from tabane.models import LANGUAGE_MODELS, LanguageConfig, LanguageModel, Tokenizer
from tabane.models.model import HubFields


@dataclass(frozen=True)
class Preset:
    """A new model of one of the usual sizes, with whatever vocabulary its texts have."""

    architecture: str = "gpt"
    size: str = "small"

    def __post_init__(self) -> None:
        self.config(1)  # refuses unknown names

    def config(self, vocabulary: int) -> LanguageConfig:
        if self.architecture not in LANGUAGE_MODELS:
            raise ValueError(f"there is no architecture {self.architecture!r}; they are {', '.join(LANGUAGE_MODELS)}.")
        return LANGUAGE_MODELS[self.architecture].config_class().preset(self.size, vocabulary)


@dataclass(frozen=True)
class Pretrained:
    """A folder or a name on the Hub. With a `lora` rank, only adapters of that rank are trained."""

    name: str | os.PathLike[str]
    lora: int | None = None


class Start(NamedTuple):
    model: LanguageModel
    tokenizer: Tokenizer | None  # None for a new model
    settings: dict[str, Any]  # from which `origin_of` gives the origin again


def load_language_model(name: str | os.PathLike[str]) -> tuple[LanguageModel, Tokenizer]:
    model = models.from_pretrained(name, dtype=tb.float32)
    if not isinstance(model, LanguageModel):
        raise ValueError(f"{name} is a {type(model).__name__}, and this needs a language model.")
    return model, models.load_tokenizer(name)


def start_from(origin: LanguageConfig | Pretrained) -> Start:
    if isinstance(origin, LanguageConfig):
        name, cls = next(pair for pair in LANGUAGE_MODELS.items() if pair[1].config_class() is type(origin))
        return Start(cls(origin), None, {"architecture": name, **asdict(origin)})
    model, tokenizer = load_language_model(origin.name)
    digest = hashlib.sha256(repr(model.config).encode())
    for weight in model.parameters():
        digest.update(np.ascontiguousarray(weight.detach()).data)
    if origin.lora is not None:
        models.add_lora(model, origin.lora)
    folder = Path(origin.name).expanduser()
    name = str(folder.resolve() if folder.is_dir() else origin.name)
    return Start(model, tokenizer, {"pretrained": name, "sha256": digest.hexdigest(), "lora": origin.lora})


def origin_of(settings: Mapping[str, Any]) -> LanguageConfig | Pretrained:
    if "pretrained" in settings:
        return Pretrained(settings["pretrained"], settings["lora"])
    fields = HubFields(settings, "the checkpoint's model")
    config = fields.build(LANGUAGE_MODELS[fields.require("architecture", *LANGUAGE_MODELS)].config_class())
    fields.finish()
    return config


@dataclass(frozen=True)
class TrainedWeights:
    """A checkpoint's part for all that training changes in a model. The frozen weights stay with the origin."""

    model: LanguageModel

    def state_dict(self) -> dict[str, Tensor]:
        """The Parameters themselves, of which a checkpoint takes this rank's pieces."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.is_trained}

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        if different := weights.keys() ^ self.state_dict().keys():
            raise tb.FormatError(f"the checkpoint's weights do not fit its model, in {min(different)!r} for one.")
        self.model.load_state_dict(weights, strict=False)
