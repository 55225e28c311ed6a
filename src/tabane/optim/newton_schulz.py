"""The Newton–Schulz iteration, which keeps a matrix's singular vectors and moves its singular values near 1."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from tabane.tensors import functions as ops
from tabane.tensors.core import Tensor

_BATCH_ELEMENTS = 2**20  # a larger batch would save no launches worth its temporaries


class Iteration(NamedTuple):
    """A matrix is divided by its norm plus `eps`. Each step then takes a singular value s to as + bs³ + cs⁵."""

    a: float
    b: float
    c: float
    eps: float
    steps: int


PUBLISHED = Iteration(3.4445, -4.7750, 2.0315, 1e-7, 5)


def orthogonalized(x: Tensor, iteration: Iteration) -> Tensor:
    """Of a stack of matrices that are no taller than wide, which makes their Gram matrices the smaller ones."""
    x = x / (ops.sqrt((x * x).sum((-2, -1), keepdims=True)) + iteration.eps)
    for _ in range(iteration.steps):
        gram = x @ x.mT
        x = (gram @ gram * iteration.c + gram * iteration.b) @ x + x * iteration.a
    return x


def orthogonalized_all(stacks: list[Tensor], iteration: Iteration) -> list[Tensor]:
    """Of stacks (count, rows, columns). Matrices of one shape, or of its transpose, share their products."""
    tall = [x.shape[1] > x.shape[2] for x in stacks]
    wide = [x.mT if turned else x for x, turned in zip(stacks, tall)]
    for batch in _batches(wide):
        joined = orthogonalized(ops.concat([wide[index] for index in batch]), iteration)
        bounds = itertools.accumulate((len(wide[index]) for index in batch), initial=0)
        for index, (start, stop) in zip(batch, list(itertools.pairwise(bounds))):
            wide[index] = joined[start:stop]
    return [x.mT if turned else x for x, turned in zip(wide, tall)]


def _batches(stacks: list[Tensor]) -> list[list[int]]:
    alike: dict[Any, list[list[int]]] = {}
    for index, x in enumerate(stacks):
        batches = alike.setdefault((x.shape[1:], x.dtype), [])
        if not batches or sum(stacks[other].size for other in batches[-1]) + x.size > _BATCH_ELEMENTS:
            batches.append([])
        batches[-1].append(index)
    return [batch for batches in alike.values() for batch in batches]
