"""Finding the attributes that a model's code reads as sizes, and the groups that it cannot do with less of.

The graph shows what was computed, and not where Python took its sizes from. So each group loses a channel on trial.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tabane.adaptive.pruning.cutting import Attribute, Bindings, Cutter
from tabane.adaptive.pruning.groups import ChannelGroup
from tabane.adaptive.pruning.resizing import layer_sizes, sizes_of
from tabane.ir.types import Array

_HEAD_COUNT = re.compile(r"heads?$")
_MOST_TRIALS = 40


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _owner(group: ChannelGroup) -> str:
    """The innermost module that holds all its weights."""
    levels = zip(*(name.split(".")[:-1] for name, _ in group.members))
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


class Probe:
    """Tries out every group.

    Attributes:
        bindings: the attributes to change along with the weights.
        refusals: for each group that must stay whole, why.
    """

    def __init__(self, cutter: Cutter[Any], groups: Sequence[ChannelGroup]) -> None:
        self._cutter, self._modules = cutter, dict(cutter.model.named_modules())
        self.bindings: dict[Attribute, Array] = {}
        self.refusals: dict[str, str] = {}
        everywhere = (axis for axes in cutter.coupling.axes.values() for axis in axes if axis is not None)
        self._axes = list({axis.tobytes(): axis for axis in everywhere if axis.any()}.values())
        self._head_counts = self._likely_head_counts(groups)
        # Most models pass with all groups at once. A set that fails is halved.
        pending = [[group for group in groups if group.exact == exact] for exact in (False, True)]
        while pending:
            if len(together := pending.pop()) == 1:
                self._settle(together[0])
            elif together and self._fault(
                together, {k: x for each in together for k, x in self._head_counts[each].items()}
            ):
                pending += together[len(together) // 2 :], together[: len(together) // 2]

    def _fault(self, groups: Sequence[ChannelGroup], more: Bindings) -> str | None:
        """Adopts `more` if there is none."""
        removed = np.array([group.labels[0] for group in groups])
        fault = self._cutter.fault(self._cutter.cut(removed, {**self.bindings, **more}), removed)
        if not fault:
            self.bindings.update(more)
        return fault

    def _candidates(self, group: ChannelGroup) -> dict[Attribute, Array]:
        """The attributes near the group that equal the length of an axis that it runs through, the nearest first."""
        lengths = {len(axis): axis for axis in reversed(self._axes) if group.labels[0] in axis}
        owner, found = _owner(group), {}
        inner = [path for path in self._modules if _is_within(path, owner)]
        for path in inner + [path for path in reversed(self._modules) if path != owner and _is_within(owner, path)]:
            for name, value in sizes_of(module := self._modules[path]).items():
                size = value[0] if isinstance(value, tuple) and len(value) == 1 else value
                if size in lengths and (path, name) not in self.bindings and name not in layer_sizes(module):
                    found[path, name] = lengths[size]
        return found

    def _likely_head_counts(self, groups: Sequence[ChannelGroup]) -> dict[ChannelGroup, Bindings]:
        """These should be true even where a plain call does not read them: a key-value cache does."""
        found = {
            group: {
                (path, name): axis
                for (path, name), axis in self._candidates(group).items()
                if path == _owner(group) and _HEAD_COUNT.search(name)
            }
            for group in groups
        }
        claims = Counter(itertools.chain.from_iterable(found.values()))
        return {group: {key: axis for key, axis in own.items() if claims[key] == 1} for group, own in found.items()}

    def _guesses(self, group: ChannelGroup) -> Iterator[Bindings]:
        """Small sets come first, so that an attribute that only happens to be equal is left alone."""
        likely, candidates = self._head_counts[group], self._candidates(group)
        others = [key for key in candidates if key not in likely]
        by_class = defaultdict(list)
        for path, name in others:
            by_class[type(self._modules[path]), name].append((path, name))
        families = [keys for keys in by_class.values() if len(keys) > 1]
        ones, twos, threes = (itertools.combinations(others, count) for count in (1, 2, 3))
        for keys in itertools.chain([()], itertools.islice(ones, _MOST_TRIALS // 2), families, twos, threes):
            yield {**likely, **{key: candidates[key] for key in keys}}

    def _settle(self, group: ChannelGroup) -> None:
        faults = []
        for guess in itertools.islice(self._guesses(group), _MOST_TRIALS):
            if not (fault := self._fault([group], guess)):
                return
            faults.append(fault)
        self.refusals[group.name] = f"the model's code fixes this size: with one channel less, {faults[0]}"
