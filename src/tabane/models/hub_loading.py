"""Building a model from a checkpoint's config.json, and filling it from the safetensors files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tabane.models.hub import Source
from tabane.models.hub_fields import HubFields, UnsupportedError
from tabane.models.model import Model
from tabane.models.timm import TimmModel
from tabane.models.weight_files import CONFIG, INDEX, WEIGHTS, Stored, contents_of, shard_names
from tabane.models.weights import fill
from tabane.tensors.serialization import FormatError

# Fields that transformers may write for any architecture.
_OUTDATED_BY_SAVING = ("_name_or_path", "_attn_implementation_autoset", "transformers_version", "dtype", "torch_dtype")
_NOTES = (
    *("id2label", "label2id", "_num_labels", "problem_type", "task_specific_params", "transformers.js_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tokenizer_class", "use_cache", "gradient_checkpointing"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_past", "chunk_size_feed_forward"),
)


def load_model(source: Source, architectures: Mapping[str, type[Model]], dtype: Any) -> Any:
    files = source.files(CONFIG, INDEX)
    if CONFIG not in files:
        raise FileNotFoundError(f"{source.name} has no {CONFIG}. If it holds a LoRA adapter, use load_lora.")
    model = _build(HubFields.read(files[CONFIG]), architectures).astype(dtype)
    fill(model.stored_weights(), model.modernized(_stored_tensors(source, files.get(INDEX))), source.name)
    return model.eval()


def _build(fields: HubFields, architectures: Mapping[str, type[Model]]) -> Model:
    if "architecture" in fields:
        by_name = {name: cls for cls in architectures.values() if issubclass(cls, TimmModel) for name in cls.presets}
        cls: type[Model] = _chosen(fields, "architecture", by_name)
    else:
        cls = _chosen(fields, "model_type", architectures)
    classes = fields.take("architectures", None, tuple[str, ...] | None)
    if classes and cls.hub_class is not None and cls.hub_class not in classes:
        raise UnsupportedError(f"{fields.source} is for {' and '.join(classes)}, and Tabane has only {cls.hub_class}.")
    for name in _OUTDATED_BY_SAVING:
        fields.take(name, None)
    fields.ignore(*_NOTES)
    fields.require("is_encoder_decoder", False)
    model = cls.from_hub_config(fields)
    fields.finish()
    model.hub_notes = fields.ignored
    return model


def _chosen(fields: HubFields, field: str, options: Mapping[str, type[Model]]) -> type[Model]:
    if (name := fields.take(field, kind=str)) not in options:
        raise UnsupportedError(
            f"{fields.source} has the {field} {name!r}, and Tabane has {', '.join(sorted(options))}."
        )
    return options[name]


def _stored_tensors(source: Source, index: Path | None) -> dict[str, Stored]:
    if single := source.files(WEIGHTS):
        return contents_of(single[WEIGHTS])
    if index is None:
        raise FileNotFoundError(
            f"{source.name} has no {WEIGHTS} or {INDEX}. Tabane never opens pickle files such as pytorch_model.bin, "
            "since they can run code; convert the weights to safetensors."
        )
    names = shard_names(index)
    shards = source.files(*dict.fromkeys(names.values()))
    stored: dict[str, Stored] = {}
    for name in dict.fromkeys(names.values()):
        if name not in shards:
            raise FileNotFoundError(f"{source.name} has no {name}, which its {INDEX} names.")
        for key, tensor in contents_of(shards[name]).items():
            if names.get(key) != name:
                raise FormatError(f"{shards[name]} holds {key!r}, which {INDEX} does not put there.")
            stored[key] = tensor
    return stored
