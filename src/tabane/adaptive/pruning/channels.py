"""A model's channels, in the groups that can be pruned."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Generic

import numpy as np

import tabane as tb
from tabane import nn
from tabane.adaptive.pruning.cost import Cost
from tabane.adaptive.pruning.cutting import Cutter
from tabane.adaptive.pruning.graph import variables_of
from tabane.adaptive.pruning.groups import ChannelGroup, grouped
from tabane.adaptive.pruning.probing import Probe
from tabane.adaptive.pruning.resizing import Model
from tabane.nn.loading import listed


class Channels(Generic[Model]):
    """Traces `model(example)` to find which channels can only go together. A tuple is several arguments.

    It works on the weights as they are now, and never changes the model.

    Attributes:
        groups: by name. Channels that reach an input, an output or an operator that mixes them up are in none.
        left_whole: the groups that the graph allows and the model's Python code does not, each with the reason.
    """

    def __init__(self, model: Model, example: Any) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"pruning needs an nn.Module, got a {type(model).__name__}.")
        self._cutter = cutter = Cutter(model, example)
        found = grouped(variables_of(cutter.model), cutter.axes, cutter.coupling.summed)
        probe = Probe(cutter, found)
        self._bindings, self.left_whole = probe.bindings, probe.refusals
        self.groups = {group.name: group for group in found if group.name not in self.left_whole}

    @functools.cached_property
    def cost(self) -> Cost:
        return Cost(self._cutter, list(self.groups.values()))

    def prune(self, rates: float | Mapping[str, float]) -> Model:
        """A smaller copy, without that share of the weakest channels in every group, or in those that are named.

        The counts are rounded, and one channel always stays.
        """
        by_name = rates if isinstance(rates, Mapping) else dict.fromkeys(self.groups, rates)
        for rate in by_name.values() if isinstance(rates, Mapping) else [rates]:
            if not 0 <= rate < 1:
                raise ValueError(f"a rate is the share of channels to remove, from 0 to below 1; got {rate}.")
        counts = {(group := self._group(name)): round(rate * group.size) for name, rate in by_name.items()}
        return self.remove({group.name: group.weakest(min(count, group.size - 1)) for group, count in counts.items()})

    def remove(self, channels: Mapping[str, Iterable[int]]) -> Model:
        """A smaller copy, without these channels of these groups."""
        labels = [np.zeros(0, int)]
        for name, given in channels.items():
            group, numbers = self._group(name), sorted(set(given))
            if not set(numbers) < set(range(group.size)):
                raise ValueError(
                    f"{name} has the channels 0 to {group.size - 1}, and must keep one; got {numbers!s:.80} to remove."
                )
            labels.append(group.labels[np.array(numbers, int)])
        model = self._cutter.cut(removed := np.concatenate(labels), self._bindings)
        if fault := self._cutter.fault(model, removed):
            raise ValueError(
                f"the code of this {type(model).__name__} does not fit these widths: {fault}. "
                "Have it take its sizes from the shapes of tensors, or prune other groups."
            )
        tb.eval(variables_of(model))  # so that it no longer holds the original's weights
        return model

    def _group(self, name: str) -> ChannelGroup:
        if name in self.left_whole:
            raise ValueError(f"{name} cannot be pruned, since {self.left_whole[name]}")
        if name not in self.groups:
            raise ValueError(f"there is no group of channels {name!r}; the groups are {listed(self.groups)}.")
        return self.groups[name]
