"""How much a batch weighs, when its mean loss is averaged with those of others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tabane import Tensor
from tabane.data import PADDING


def count_targets(*fields: Any) -> int:
    """The number of targets that `F.cross_entropy` averages over, or else the number of examples.

    The targets are the last of several fields, or a dict's "labels", if that is an array of integers or a list of such
    arrays. Those that are -100 do not count.
    """
    first, targets = fields[0], fields[-1] if len(fields) > 1 else None
    if isinstance(first, Mapping):
        first, targets = next(iter(first.values())), first.get("labels") if targets is None else targets
    arrays = targets if isinstance(targets, list) else [targets]
    if all(isinstance(x, np.ndarray | Tensor) and x.dtype.kind in "iu" for x in arrays):
        return sum(int(np.count_nonzero(np.asarray(x) != PADDING)) for x in arrays)
    return getattr(first, "batch_size", None) or len(first)
