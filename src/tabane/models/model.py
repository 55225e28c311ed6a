"""The base class of every architecture: a Module that has a form on the Hugging Face Hub."""

from __future__ import annotations

import dataclasses
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np

from tabane import nn
from tabane.ir.types import Array
from tabane.models.hub_fields import HubFields as HubFields, UnsupportedError as UnsupportedError
from tabane.models.weight_files import SHARD_BYTES, write_checkpoint
from tabane.models.weights import Keys, listed
from tabane.tensors import random_stream
from tabane.tensors.variables import Variable


class Model(nn.Module):
    """Subclasses take one argument, a frozen dataclass, and declare its class by annotating `config`.

    By default, config.json holds that dataclass's fields, and the checkpoint's keys are the state dict's. Weights that
    are tied are saved once, under their first name, and load from any of their names.
    """

    config: Any
    hub_type: ClassVar[str]  # config.json's model_type, or timm's family of architectures
    hub_class: ClassVar[str | None] = None  # its class in transformers, for the field `architectures`
    hub_prefix: ClassVar[str] = ""  # a start of keys that some checkpoints leave out
    hub_leftovers: ClassVar[tuple[str, ...]] = ()  # patterns, as for fnmatch, of keys that older checkpoints also hold
    head_name: ClassVar[str] = "lm_head"  # the output layer, if it is a Module of its own
    hub_notes: Mapping[str, Any] = MappingProxyType({})  # the loaded fields that do not affect the result

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def from_hub_config(cls, fields: HubFields) -> Self:
        """A new model. The caller reads the fields that all architectures share, and refuses those left unread."""
        return cls(fields.build(typing.get_type_hints(cls)["config"]))

    def hub_config(self) -> dict[str, Any]:
        """The fields that `from_hub_config` reads."""
        return dataclasses.asdict(self.config)

    def hub_keys(self, key: str) -> str | list[str]:
        """The checkpoint's key for one of the state dict. With a list, it has a key for each slice of axis 0."""
        return key

    def adapter_path(self, path: str) -> str:
        """What peft calls a layer: its path in transformers' model, which may differ from that in its checkpoints."""
        return path

    def stored_weights(self) -> list[tuple[Variable, list[Keys]]]:
        """Each distinct weight, with what `hub_keys` gives for each of its names."""
        found: dict[int, tuple[Variable, list[Keys]]] = {}
        for key, variable in self._saved().items():
            found.setdefault(id(variable), (variable, []))[1].append(self.hub_keys(key))
        return list(found.values())

    def save_pretrained(self, folder: str | os.PathLike[str], *, max_shard_bytes: int = SHARD_BYTES) -> None:
        """Writes config.json and safetensors files, as `from_pretrained` and transformers or timm read them.

        A model that is already in the folder stays until the new one is complete. Other files are left alone.
        """
        self._check_matches_config()
        weights: dict[str, Array] = {}
        for variable, (keys, *_) in self.stored_weights():
            whole = np.asarray(variable.detach())  # a view
            weights |= {keys: whole} if isinstance(keys, str) else dict(zip(keys, whole, strict=True))
        write_checkpoint(Path(folder).expanduser(), self._config_file(), weights, max_shard_bytes)

    def _config_file(self) -> dict[str, Any]:
        fields = {**self.hub_notes, "model_type": self.hub_type, **self.hub_config()}
        if self.hub_class is not None:
            fields |= {"architectures": [self.hub_class], "dtype": next(self.parameters()).dtype.name}
        return fields

    def _check_matches_config(self) -> None:
        """A checkpoint of a model whose layers were replaced would not load again."""
        position = random_stream.get_state()
        built = type(self)(self.config)  # its weights are never computed
        random_stream.set_state(position)
        ours, theirs = (
            {str(keys): variable.shape for variable, (keys, *_) in model.stored_weights()} for model in (self, built)
        )
        if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise ValueError(
                f"save_pretrained needs the weights that the model's config describes, and {listed(changed)} differ. "
                "Call merge_lora or save_lora for adapters, reset_classifier for other classes, "
                "or else use tb.save(path, model.state_dict())."
            )
