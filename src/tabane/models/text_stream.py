"""Turning tokens into text as they arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"  # what a tokenizer gives for part of a character
_LEAD = 4  # tokens before the new ones, which decide things such as a leading space
_CHARACTER_BYTES = 4


class TextStream:
    """Gives out only whole characters, and nothing that may yet turn out to begin a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._decode, self._stops = decode, stops
        leads = [prompt[-length:] for length in range(_LEAD, _LEAD + _CHARACTER_BYTES)]
        self._lead = next((lead for lead in leads if not decode(lead).startswith(_BROKEN)), leads[0])
        self._waiting: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._waiting_text()
        if text and not text.endswith(_BROKEN):
            self._lead, self._waiting = self._waiting, []
            return self._release(text)
        whole = text.rstrip(_BROKEN)
        return self._release(whole) if any(stop in self._held + whole for stop in self._stops) else ""

    def finish(self) -> str:
        """All that was held back, less a last character that is incomplete."""
        if self.stopped:
            return ""
        return self._release(self._waiting_text().rstrip(_BROKEN)) + self._held

    def _waiting_text(self) -> str:
        before, after = self._decode(self._lead), self._decode(self._lead + self._waiting)
        # A prompt's last character may have been incomplete.
        return after[len(before if after.startswith(before) else before.rstrip(_BROKEN)) :]

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]  # the first to be complete, however the text was cut into tokens
        cut = next((i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]
