"""The base class of every architecture: a Module that has a form on the Hugging Face Hub."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from tabane import nn
from tabane.ir.types import Array
from tabane.models.hub_fields import HubFields as HubFields, UnsupportedError as UnsupportedError
from tabane.models.weight_files import SHARD_BYTES, write_checkpoint
from tabane.models.weights import Keys, each_key
from tabane.nn.loading import listed
from tabane.nn.module import IncompatibleKeys
from tabane.tensors import random_stream
from tabane.tensors.variables import Variable

_Value = TypeVar("_Value")


class Model(nn.Module):
    """Subclasses take one argument, a frozen dataclass, and declare its class by annotating `config`.

    By default, config.json holds that dataclass's fields. The checkpoint's keys are the state dict's. Weights that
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
        # Llama would pass over a MistralConfig's window. A subclass from elsewhere may read fields of its own.
        if type(self).__module__.startswith("tabane.") and type(config) is not (needed := self.config_class()):
            raise TypeError(f"{type(self).__name__} needs a {needed.__name__}, got a {type(config).__name__}.")
        self.config = config

    @classmethod
    def config_class(cls) -> Any:
        return typing.get_type_hints(cls)["config"]

    @classmethod
    def from_hub_config(cls, fields: HubFields) -> Self:
        """A new model. The caller reads the fields that all architectures share, and refuses those left unread."""
        return cls(fields.build(cls.config_class()))

    def hub_config(self) -> dict[str, Any]:
        """The fields that `from_hub_config` reads."""
        return dataclasses.asdict(self.config)

    def adapter_path(self, path: str) -> str:
        """What peft calls a layer: its path in transformers' model, which may differ from that in its checkpoints."""
        return path

    def stored_weights(self) -> list[tuple[Variable, list[Keys]]]:
        """Each distinct weight, with the key or keys of each of its names."""
        found: dict[int, tuple[Variable, list[Keys]]] = {}
        sliced = self._sliced()
        for name, variable in self._saved().items():
            found.setdefault(id(variable), (variable, []))[1].append(sliced.get(name, name))
        return list(found.values())

    def modernized(self, checkpoint: Mapping[str, _Value]) -> dict[str, _Value]:
        """A checkpoint with the prefix that older ones lack, and without their leftovers."""
        known = {*self._saved(), *each_key(self._sliced().values())}
        found = {}
        for key, value in checkpoint.items():
            full = f"{self.hub_prefix}{key}"
            if not any(fnmatch.fnmatchcase(full, pattern) for pattern in self.hub_leftovers):
                found[full if full in known and full not in checkpoint else key] = value
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """It also takes the tensors of any checkpoint that `from_pretrained` reads."""
        given = self.modernized(state_dict) if isinstance(state_dict, Mapping) else state_dict
        return super().load_state_dict(given, strict)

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
                "tb.adaptive.save_pruned for a pruned model, or else use tb.save(path, model.state_dict())."
            )
