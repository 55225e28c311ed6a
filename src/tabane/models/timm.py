"""timm's form of config.json, which names a preset and the arguments that differ from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tabane.models.hub_fields import HubFields
from tabane.models.vision import ImageClassifier

_ARGUMENTS = {"channels": "in_chans", "dropout": "drop_rate", "stochastic_depth": "drop_path_rate"}


class TimmModel(ImageClassifier):
    """It is saved in timm's form if timm can build it, and in the default form otherwise."""

    presets: ClassVar[Mapping[str, Any]]  # configs, by their names in timm

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """A new model of the size that timm calls `name`, with `changes` to its config."""
        if name not in cls.presets:
            raise ValueError(f"there is no {cls.__name__} {name!r}; the presets are {', '.join(cls.presets)}.")
        return cls(dataclasses.replace(cls.presets[name], **changes))

    @classmethod
    def from_hub_config(cls, fields: HubFields) -> Self:
        if "architecture" not in fields:
            return super().from_hub_config(fields)
        name = fields.take("architecture")
        fields.ignore("pretrained_cfg", "num_features", "label_names", "label_descriptions")
        fields.require("global_pool", "avg")
        arguments, usual = fields.section("model_args"), cls.presets[name]
        arguments.require("global_pool", "avg")
        changes = {ours: arguments.take(theirs, getattr(usual, ours)) for ours, theirs in _ARGUMENTS.items()}
        return cls.preset(
            name, classes=arguments.take("num_classes", fields.take("num_classes", usual.classes)), **changes
        )

    def _config_file(self) -> dict[str, Any]:
        for name, usual in self.presets.items():
            changes = {ours: x for ours in _ARGUMENTS if (x := getattr(self.config, ours)) != getattr(usual, ours)}
            if dataclasses.replace(usual, classes=self.config.classes, **changes) == self.config:
                return {
                    "pretrained_cfg": {},
                    **self.hub_notes,
                    "architecture": name,
                    "num_classes": self.config.classes,
                    "model_args": {_ARGUMENTS[ours]: value for ours, value in changes.items()},
                }
        return super()._config_file()
