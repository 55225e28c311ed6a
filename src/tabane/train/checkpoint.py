"""The checkpoint file: all that is needed to resume a run or to sample from its model. See docs/formats.md."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import tabane as tb
from tabane.models import GPT, GPTConfig
from tabane.train.loop import Trainer

FILE_NAME = "checkpoint.safetensors"
_FORMAT = "tabane-checkpoint"
_VERSION = 1


def settings_of(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Everything that decides a run's result."""
    return {
        "model": {"architecture": "gpt", **asdict(trainer.model.config)},
        "data": {"characters": len(trainer.corpus.tokens), "sha256": trainer.corpus.digest},
        "recipe": asdict(trainer.recipe),
    }


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, dict[str, Any]]
    vocabulary: str
    step: int
    model: dict[str, Any]
    optimizer: dict[str, Any]

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        return cls(settings_of(trainer), trainer.corpus.vocabulary.characters, **trainer.state_dict())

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
        return [
            f"{section} {name} was {_brief(old)} and is now {_brief(new)}"
            for section, settings in settings_of(trainer).items()
            for name, new in settings.items()
            if (old := self.settings[section].get(name)) != new
        ]

    def restore(self, trainer: Trainer) -> None:
        trainer.load_state_dict(vars(self))

    def build_model(self) -> GPT:
        sizes = {name: value for name, value in self.settings["model"].items() if name != "architecture"}
        model = GPT(GPTConfig(**sizes))
        model.load_state_dict(self.model)
        return model


def _brief(setting: Any) -> str:
    return setting[:12] if isinstance(setting, str) else str(setting)
