"""Conversations as examples for a language model, with loss on the assistant's turns only."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tabane.data.arguments import at_least
from tabane.data.datasets import digest_of
from tabane.data.line_datasets import TextLines
from tabane.data.lines import FilePath, Line
from tabane.data.windows import PADDING, Batch
from tabane.tensors.serialization import FormatError

_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTokenizer(Protocol):
    """The part of what `tb.models.load_tokenizer` gives that is needed here."""

    @property
    def end_ids(self) -> Sequence[int]: ...

    def chat(self, messages: Any, *, add_generation_prompt: bool = True, **variables: Any) -> list[int]: ...

    def decode(self, ids: Iterable[int]) -> str: ...


class ChatLines(TextLines):
    """JSON Lines of `{"messages": [{"role": ..., "content": ...}, ...]}`, as (inputs, targets).

    The targets are the next tokens where the model would generate them, from a reply's start through its end token,
    and -100 elsewhere. A reply with `"weight": 0`, or one that opens the conversation, has no loss. A record's `tools`
    go to the template. A batch is a list of inputs and a list of targets, or two arrays with `collate_fn=padded`.

    Args:
        max_length: longer examples lose their end.
    """

    def __init__(
        self, paths: FilePath | Iterable[FilePath], tokenizer: ChatTokenizer, max_length: int | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = None if max_length is None else at_least(1, "max_length", max_length)
        super().__init__(paths)
        self.digest = digest_of(self.digest, self.max_length, self[0][0].tolist())

    def read_batch(self, indices: Any) -> Any:
        return tuple(map(list, zip(*self._examples(indices))))

    def _check(self, line: Line) -> None:
        self._parse(line, tokenize=self.max_length is not None)  # a cut may leave nothing to learn

    def _parse(self, line: Line, tokenize: bool = True) -> Batch | None:
        record = line.record()
        try:
            replies = _replies(record)
            return self._tokenized(record, replies) if tokenize else None
        except ValueError as error:
            raise FormatError(f"{line.where}: {error}") from None

    def _tokenized(self, record: Mapping[str, Any], replies: list[int]) -> Batch:
        messages = record["messages"]
        variables = {"tools": record["tools"]} if record.get("tools") else {}

        def render(count: int, prompt: bool = False) -> list[int]:
            return self.tokenizer.chat(messages[:count], add_generation_prompt=prompt, **variables)

        ids = render(len(messages))
        targets = np.full(len(ids), PADDING, np.int64)
        for turn in replies:
            start = self._shared_length(render(turn, prompt=True), ids, turn)
            through = render(turn + 1)
            ends = (i + 1 for i in range(start, min(len(through), len(ids))) if ids[i] in self.tokenizer.end_ids)
            stop = next(ends, None) or self._shared_length(through, ids, turn)
            targets[start:stop] = ids[start:stop]
        inputs, targets = np.array(ids[:-1], np.int64)[: self.max_length], targets[1:][: self.max_length]
        if (targets == PADDING).all():
            raise ValueError(
                f"none of the {len(inputs)} tokens that are kept is the assistant's; "
                "raise max_length, or remove this conversation."
            )
        return inputs, targets

    def _shared_length(self, beginning: list[int], ids: list[int], turn: int) -> int:
        """How many of `ids` the beginning accounts for. Its last tokens may have merged with what follows."""
        shared = next((i for i, (a, b) in enumerate(zip(beginning, ids)) if a != b), min(len(beginning), len(ids)))
        if shared < len(beginning) and not self.tokenizer.decode(ids).startswith(self.tokenizer.decode(beginning)):
            raise ValueError(
                f"the chat template rewrites the text before the end of message {turn + 1} once more follows, so that "
                "reply cannot be located; use a template that only appends, or one conversation for each reply."
            )
        return shared


def _replies(record: Mapping[str, Any]) -> list[int]:
    """The positions of the messages that have a loss."""
    if not isinstance(messages := record.get("messages"), list):
        raise ValueError(f'a conversation needs a list of "messages", and this has the keys {list(record)}.')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f'message {number} needs a "role" among {", ".join(_ROLES)}, got {message!r:.80}.')
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise ValueError(f'message {number} needs a string as its "content", got {content!r:.80}.')
        if message.get("weight") not in (None, 0, 1):
            raise ValueError(f'the "weight" of message {number} must be 0 or 1, got {message["weight"]!r:.80}.')
    replies = [i for i, x in enumerate(messages) if i and x["role"] == "assistant" and x.get("weight") != 0]
    if not replies:
        raise ValueError("this conversation has no reply of the assistant's to learn from; add one, or remove it.")
    return replies
