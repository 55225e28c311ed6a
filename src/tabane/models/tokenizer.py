"""A checkpoint's tokenizer, with its special tokens and chat template."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabane.data.extras import from_extra
from tabane.data.text import read_text
from tabane.models.chat_template import render
from tabane.models.hub import Source
from tabane.models.hub_fields import HubFields, read_json
from tabane.models.weight_files import CONFIG, write_settings
from tabane.tensors.serialization import FormatError, replacing

_PIPELINE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_GENERATION = "generation_config.json"


def load_tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a checkpoint in a folder or on the Hugging Face Hub. It needs the `hub` extra."""
    source = Source(name_or_folder, revision)
    files = source.files(_PIPELINE, _SETTINGS, _SPECIAL, _TEMPLATE, _GENERATION, CONFIG)
    if _PIPELINE not in files:
        raise FileNotFoundError(
            f"{source.name} has no {_PIPELINE}; load the tokenizer from the original checkpoint, "
            "or write that file with transformers' save_pretrained."
        )
    return Tokenizer(source.name, files)


class Tokenizer:
    """Text to token ids and back, as tokenizer.json says, with no padding or truncation.

    Attributes:
        end_ids: the tokens that end a text or a reply.
        chat_template: the template's source, or None.
    """

    def __init__(self, name: str, files: Mapping[str, Path]) -> None:
        self.name = name
        self._settings = {x: read_json(files[x]) for x in (_SETTINGS, _SPECIAL, _GENERATION) if x in files}
        self._source = read_text(files[_PIPELINE])
        library = from_extra("tokenizers", "hub")
        try:
            self._pipeline = library.Tokenizer.from_str(self._source)
        except Exception as error:  # the library raises no narrower class
            raise FormatError(f"{files[_PIPELINE]} is not a tokenizer: {error}.") from None
        self._pipeline.no_padding()
        self._pipeline.no_truncation()
        settings = self._settings.get(_SPECIAL, {}) | self._settings.get(_SETTINGS, {})
        self._special = _special_tokens(settings)
        self.chat_template = read_text(files[_TEMPLATE]) if _TEMPLATE in files else _default_template(settings, name)
        ends = [i for x in (_GENERATION, CONFIG) if x in files for i in _end_ids(HubFields.read(files[x]))]
        if "eos_token" in self._special:
            ends.append(self._pipeline.token_to_id(self._special["eos_token"]))
        self.end_ids: tuple[int, ...] = tuple(dict.fromkeys(i for i in ends if i is not None))

    def __len__(self) -> int:
        size: int = self._pipeline.get_vocab_size()
        return size

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids, with those that the tokenizer puts around a text, such as Llama's first token."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one string, got a {type(text).__name__}; for messages, use chat().")
        ids: list[int] = self._pipeline.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._pipeline.decode(list(map(int, ids)), skip_special_tokens=skip_special_tokens)
        return text

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The ids of a conversation, ending where the assistant's reply starts. The template also sees `variables`."""
        if self.chat_template is None:
            raise ValueError(f"{self.name} has no chat template, so it only continues text; use encode().")
        if not messages or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise ValueError(
                f"chat needs messages such as [{{'role': 'user', 'content': 'Hi'}}], got {messages!r:.80}."
            )
        conversation = [{key: value for key, value in x.items() if value is not None} for x in messages]
        given = {"messages": conversation, "add_generation_prompt": add_generation_prompt, **variables}
        text = render(self.chat_template, {**self._special, "tools": None, "documents": None, **given}, self.name)
        return self.encode(text, add_special_tokens=False)  # the template writes its own

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that `load_tokenizer` and transformers read, in place of any earlier tokenizer's."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        settings = {_SETTINGS: {}, **self._settings}
        settings[_GENERATION] = settings.get(_GENERATION, {}) | {"eos_token_id": list(self.end_ids) or None}
        texts = {_PIPELINE: self._source} | ({_TEMPLATE: self.chat_template} if self.chat_template else {})
        with contextlib.ExitStack() as commits:
            for name, text in texts.items():
                commits.enter_context(replacing(folder / name)).write_bytes(text.encode())
            for name, contents in settings.items():
                write_settings(folder / name, contents, commits)
        for name in {_SPECIAL, _TEMPLATE} - settings.keys() - texts.keys():
            (folder / name).unlink(missing_ok=True)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`, which is a string or an object with a `content`."""
    tokens = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings.items()}
    return {name: x for name, x in tokens.items() if name.endswith("_token") and isinstance(x, str)}


def _default_template(settings: Mapping[str, Any], name: str) -> str | None:
    kind = str | tuple[dict[str, str], ...] | None
    found = HubFields(settings, f"{_SETTINGS} of {name}").take("chat_template", None, kind)
    if isinstance(found, tuple):
        found = next((x.get("template") for x in found if x.get("name") == "default"), None)
    return found or None


def _end_ids(fields: HubFields) -> tuple[int | None, ...]:
    found = fields.take("eos_token_id", None, int | tuple[int, ...] | None)
    return found if isinstance(found, tuple) else (found,)
