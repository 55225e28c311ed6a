"""Gathering coupled channels into groups, and ranking them by L1 norm."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tabane import nn
from tabane.adaptive.pruning.coupling import WHOLE, Axis
from tabane.ir.types import Array
from tabane.tensors.variables import Variable

Member = tuple[str, int]  # a Parameter's or buffer's name, and one of its axes


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that run through the same axes of the same weights. A whole head counts as one channel.

    Attributes:
        name: the first weight that has them, with the axis, as in "fc1.weight:0".
        members: every such (name, axis).
        span: how many features one channel is, such as a head's width.
        norms: the L1 norm of each channel's weights, with every Parameter scaled to a mean of 1. Biases do not count.
        exact: whether removing a channel is the same as zeroing its weights. Under a layer norm it is not.
    """

    name: str
    members: tuple[Member, ...] = field(repr=False)
    size: int
    span: int
    exact: bool
    norms: Array = field(repr=False)
    labels: Array = field(repr=False)

    def weakest(self, count: int) -> Array:
        """The numbers of so many channels."""
        return np.argsort(self.norms, kind="stable")[:count]


def length_without(removed: Array, axis: Axis, size: int) -> int:
    return size if axis is None else size - int(np.isin(axis, removed).sum())


def _norms(labels: Array, members: Iterable[tuple[Variable, int, Array]]) -> Array:
    total = np.zeros(len(labels))
    for variable, at, axis in members:
        sums = np.abs(variable.numpy()).sum(tuple(i for i in range(variable.ndim) if i != at), np.float64)
        is_own = np.isin(axis, labels)
        own = np.bincount(np.searchsorted(labels, axis[is_own]), sums[is_own], len(labels))
        total += own / (own.mean() or 1)
    return total


def grouped(variables: Mapping[str, Variable], axes: Mapping[Member, Array], summed: Array) -> list[ChannelGroup]:
    """`axes` is in the order of the model's Parameters, and so is the result."""
    uses: dict[int, list[tuple[Member, int]]] = defaultdict(list)
    for member, axis in axes.items():
        for label, count in Counter(axis[axis != WHOLE].tolist()).items():
            uses[label].append((member, count))
    alike: dict[tuple[tuple[Member, int], ...], list[int]] = defaultdict(list)
    for label, each in uses.items():
        alike[tuple(each)].append(label)
    groups, names = [], Counter[str]()
    for signature, found in alike.items():
        members, counts = zip(*signature)
        weights = [(name, at) for name, at in members if isinstance(variables[name], nn.Parameter)]
        if len(found) > 1 and weights:
            ranked = [(name, at) for name, at in weights if not name.endswith("bias")] or weights
            names[name := "{}:{}".format(*ranked[0])] += 1
            name += f"#{names[name]}" if names[name] > 1 else ""  # the parts of a concatenation can share an axis
            labels = np.sort(found)
            norms = _norms(labels, ((variables[member[0]], member[1], axes[member]) for member in ranked))
            exact = not np.isin(labels, summed).any()
            groups.append(ChannelGroup(name, members, len(labels), math.gcd(*counts), exact, norms, labels))
    return groups
