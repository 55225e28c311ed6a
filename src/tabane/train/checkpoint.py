"""The checkpoint file: all that is needed to resume a run or to sample from its model. See docs/formats.md."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import tabane as tb
from tabane.data import Vocabulary
from tabane.models import LanguageModel, Tokenizer
from tabane.train.loop import Trainer
from tabane.train.origin import load_trained_weights, origin_of, start_from

FILE_NAME = "checkpoint.safetensors"
_FORMAT = "tabane-checkpoint"
_VERSION = 1


def settings_of(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Everything that decides a run's result."""
    return {
        "model": trainer.model_settings,
        "data": {
            "characters": len(trainer.corpus.tokens),
            "sha256": trainer.corpus.digest,
            "tokens": len(trainer.training_tokens) + len(trainer.validation_tokens),
        },
        "recipe": asdict(trainer.recipe),
    }


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, dict[str, Any]]
    vocabulary: str | None  # the characters, unless the model has a tokenizer
    step: int
    model: dict[str, Any]
    optimizer: dict[str, Any]

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        characters = trainer.tokenizer.characters if isinstance(trainer.tokenizer, Vocabulary) else None
        return cls(settings_of(trainer), characters, **trainer.state_dict())

    def save(self, folder: Path) -> None:
        tb.save(folder / FILE_NAME, {"format": _FORMAT, "version": _VERSION, **vars(self)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        if not path.exists():
            raise FileNotFoundError(f"there is no {path}; give a folder that `tabane train` wrote.")
        names = [field.name for field in fields(cls)]
        match contents := tb.load(path):
            case {"format": str(kind), "version": int(version)} if kind == _FORMAT:
                if version > _VERSION:
                    raise tb.FormatError(
                        f"{path} is a version {version} checkpoint, and this Tabane reads up to {_VERSION}; "
                        "upgrade Tabane."
                    )
                if all(name in contents for name in names):
                    return cls(*(contents[name] for name in names))
        raise tb.FormatError(f"{path} is not a checkpoint that `tabane train` wrote; use another folder.")

    def differences(self, trainer: Trainer) -> list[str]:
        """How the trainer's settings depart from these, as phrases."""
        before, now = (
            x.get("architecture") or x.get("pretrained") for x in (self.settings["model"], trainer.model_settings)
        )
        if before != now:  # their settings cannot be compared
            return [f"the model was {before} and is now {now}"]
        return [
            f"{section} {name} was {_brief(name, old)} and is now {_brief(name, new)}"
            for section, settings in settings_of(trainer).items()
            for name, new in settings.items()
            if (old := self.settings[section].get(name)) != new
        ]

    def restore(self, trainer: Trainer) -> None:
        trainer.load_state_dict(vars(self))

    def build(self) -> tuple[LanguageModel, Tokenizer | Vocabulary]:
        """The trained model, in eval mode, and its tokenizer. A pretrained origin must be as it was."""
        ours = self.settings["model"]
        model, tokenizer, settings = start_from(origin_of(ours))
        if settings.get("sha256") != ours.get("sha256"):
            raise ValueError(f"{ours['pretrained']} has changed since this run started from it; restore it.")
        load_trained_weights(model, self.model)
        return model.eval(), tokenizer or Vocabulary(self.vocabulary or "")


def _brief(name: str, setting: Any) -> str:
    return str(setting)[:12] if name == "sha256" else str(setting)
