"""Choosing each group's width: the least loss of L1 norm for a given saving of time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tabane.adaptive.pruning.cost import Cost
from tabane.adaptive.pruning.groups import ChannelGroup

_MOST_WIDTHS = 32  # that a group chooses among


def _narrower(group: ChannelGroup, multiple: int) -> list[int]:
    """The widths that fill whole vectors. The widest is last."""
    step = multiple // math.gcd(multiple, group.span)
    step *= math.ceil(group.size / step / _MOST_WIDTHS)
    return list(range(step, group.size, step))


def _harm(group: ChannelGroup, width: int) -> float:
    """It grows without bound as the norm runs out, and with the number of weights that lose channels."""
    share = np.sort(group.norms)[-width:].sum() / group.norms.sum() if group.norms.any() else 1
    return len(group.members) * float(1 / share - 1)


def chosen_widths(groups: Sequence[ChannelGroup], cost: Cost, aim: float, multiple: int) -> dict[ChannelGroup, int]:
    """Narrows one group after another until the cost is at most `aim`, or nothing more would save time."""
    widths, options = {group: group.size for group in groups}, {group: _narrower(group, multiple) for group in groups}

    def price(group: ChannelGroup) -> float:
        if not options[group]:
            return math.inf
        saving = cost(widths, group) - cost(widths | {group: options[group][-1]}, group)
        return (_harm(group, options[group][-1]) - _harm(group, widths[group])) / saving if saving > 0 else math.inf

    while groups and cost(widths) > aim and price(best := min(groups, key=price)) < math.inf:
        widths[best] = options[best].pop()
    return {group: width for group, width in widths.items() if width < group.size}
