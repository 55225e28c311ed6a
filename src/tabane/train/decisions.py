"""decisions.jsonl, which has a line for each decision of a run's policies. See docs/formats.md."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from tabane.adaptive import Policy
from tabane.tensors.serialization import replacing

FILE_NAME = "decisions.jsonl"


class DecisionLog:
    """The policies hold all their decisions, and so does a checkpoint. So the file is only ever a copy of theirs.

    Decisions are rare. Replacing it whole leaves no broken line, and drops those of the steps that a kill has undone.
    """

    def __init__(self, folder: Path, policies: Sequence[Policy]) -> None:
        self._path, self._policies, self._written = folder / FILE_NAME, policies, -1
        self.update()

    def update(self) -> None:
        if (count := sum(len(policy.decisions) for policy in self._policies)) != self._written:
            decisions = sorted((x for policy in self._policies for x in policy.decisions), key=lambda x: x.step)
            with replacing(self._path) as draft:
                draft.write_text("".join(json.dumps(x._asdict()) + "\n" for x in decisions))
            self._written = count
