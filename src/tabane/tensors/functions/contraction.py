"""`einsum`: sums of products over labelled axes, as a sequence of matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from tabane import ir
from tabane.ir import Node
from tabane.ir.errors import ShapeError
from tabane.ir.types import widened
from tabane.tensors.core import Tensor
from tabane.tensors.functions.arguments import result_dtype
from tabane.tensors.functions.matrices import diagonal_of
from tabane.tensors.recording import apply

Label = str | int  # a letter, or the place of an axis under an ellipsis, counted from the end
Labels = tuple[Label, ...]
_SUBSCRIPT = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    x: Node
    labels: Labels

    def arranged(self, labels: Iterable[Label]) -> Node:
        """The axes in the order of `labels`, with size 1 for a label that this term lacks."""
        labels, sizes = tuple(labels), dict(zip(self.labels, self.x.shape))
        moved = ir.transpose(self.x, axes=tuple(self.labels.index(label) for label in labels if label in sizes))
        return moved.reshape(*(sizes.get(label, 1) for label in labels))

    def summed_to(self, needed: Collection[Label]) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        total = ir.reduce_sum(self.x, axes=axes) if axes else self.x
        shape = (size for size, label in zip(self.x.shape, self.labels) if label in needed)
        return _Term(total.reshape(*shape), tuple(label for label in self.labels if label in needed))


def _term(x: Node, labels: Labels, sizes: dict[Label, int]) -> _Term:
    """An operand with each label at most once, and without the axes that it only broadcasts along."""
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        axes = tuple(axis for axis, label in enumerate(labels) if label == repeated[0])[:2]
        x = diagonal_of("einsum", x, 0, axes)
        labels = (*(label for axis, label in enumerate(labels) if axis not in axes), repeated[0])
    labels = tuple(label for label, size in zip(labels, x.shape) if size == sizes[label])
    return _Term(x.reshape(*(sizes[label] for label in labels)), labels)


def _product(a: _Term, b: _Term, needed: Collection[Label], sizes: dict[Label, int]) -> _Term:
    """The product of two terms, summed over the labels that they share and nothing else needs."""
    stacked = tuple(label for label in a.labels if label in b.labels and label in needed)
    summed = tuple(label for label in a.labels if label in b.labels and label not in needed)
    rows = tuple(label for label in a.labels if label not in b.labels)
    columns = tuple(label for label in b.labels if label not in a.labels)
    if not summed or not (rows or columns):  # nothing is reused, so a loop that can fuse beats a matrix product
        labels = a.labels + columns
        return _Term(a.arranged(labels) * b.arranged(labels), labels).summed_to(needed)
    lead = [sizes[label] for label in stacked]
    height, depth, width = (math.prod(sizes[label] for label in labels) for labels in (rows, summed, columns))
    left = a.arranged(stacked + rows + summed).reshape(*lead, height, depth)
    right = b.arranged(stacked + summed + columns).reshape(*lead, depth, width)
    labels = stacked + rows + columns
    return _Term((left @ right).reshape(*(sizes[label] for label in labels)), labels)


def _needed(terms: Sequence[_Term], skipped: Collection[int], output: Labels) -> set[Label]:
    return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in skipped))


def _next_pair(terms: Sequence[_Term], output: Labels, sizes: dict[Label, int]) -> tuple[int, int]:
    """The greedy choice: the product with the smallest result, then the fewest multiplications. Outer ones go last."""

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        a, b = (set(terms[i].labels) for i in pair)
        result, work = (
            math.prod(map(sizes.__getitem__, each)) for each in ((a | b) & _needed(terms, pair, output), a | b)
        )
        return bool(a and b and not a & b), result, work

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def _label_sizes(operands: Sequence[Node], inputs: Sequence[Labels]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in zip(operands, inputs):
        own = dict(zip(labels, x.shape))
        for label, size in zip(labels, x.shape):
            known = sizes.get(label, 1)
            if size != own[label] or (size != known and 1 not in (size, known)):
                axis = f"axis {label!r}" if isinstance(label, str) else "each axis under the ellipsis"
                shapes = " and ".join(str(each.shape) for each in operands)
                other = own[label] if size != own[label] else known
                raise ShapeError(f"einsum needs one size for {axis}, got {other} and {size} in shapes {shapes}.")
            sizes[label] = known if size == 1 else size
    return sizes


def contract(operands: Sequence[Node], inputs: Sequence[Labels], output: Labels) -> Node:
    """The product of operands with labelled axes, summed over the labels that are not in `output`."""
    dtype, sizes = result_dtype(*operands), _label_sizes(operands, inputs)
    terms = [_term(x.astype(widened(dtype)), labels, sizes) for x, labels in zip(operands, inputs)]
    terms = [term.summed_to(_needed(terms, (i,), output)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = pair = _next_pair(terms, output, sizes)
        terms[first] = _product(terms[first], terms[second], _needed(terms, pair, output), sizes)
        del terms[second]
    return terms[0].arranged(output).astype(dtype)


def _letters(subscript: str, subscripts: str) -> tuple[str, bool, str]:
    """The letters before an ellipsis, whether there is one, and the letters after it."""
    if not (match := _SUBSCRIPT.fullmatch(subscript)):
        raise ValueError(f"einsum needs letters and at most one '...' in each subscript, got {subscripts!r}.")
    return match[1], bool(match[2]), match[3]


def _parse(subscripts: str, operands: Sequence[Node]) -> tuple[list[Labels], Labels]:
    left, arrow, right = "".join(subscripts.split()).partition("->")
    if (count := left.count(",") + 1) != len(operands):
        raise ValueError(f"einsum needs {count} operands for {subscripts!r}, got {len(operands)}.")
    inputs: list[Labels] = []
    for subscript, x in zip(left.split(","), operands):
        before, ellipsis, after = _letters(subscript, subscripts)
        rest = x.ndim - len(before) - len(after)
        if rest < 0 or (rest and not ellipsis):
            raise ShapeError(f"einsum needs one letter for each axis, got {subscript!r} for shape {x.shape}.")
        inputs.append((*before, *range(-rest, 0), *after))
    uses = Counter(itertools.chain(*inputs))
    unnamed = sorted(label for label in uses if isinstance(label, int))
    if not arrow:
        return inputs, (*unnamed, *sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    before, ellipsis, after = _letters(right, subscripts)
    output = (*before, *unnamed, *after)
    if len(set(output)) != len(output) or not uses.keys() >= set(output):
        raise ValueError(f"einsum needs output letters that are distinct and occur in an input, got {subscripts!r}.")
    if unnamed and not ellipsis:
        raise ValueError(f"einsum needs '...' in the output when it stands for axes of an input, got {subscripts!r}.")
    return inputs, output


def _einsum(*arguments: Any) -> Node:
    *operands, subscripts = arguments
    return contract(operands, *_parse(subscripts, operands))


def einsum(subscripts: str, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Einstein summation, as in `einsum("...ij,jk->...ik", a, b)`.

    The operands are always multiplied in a cheap order; `optimize` is accepted so that NumPy code runs unchanged.
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes a string such as 'ij,jk->ik' first, got a {type(subscripts).__name__}.")
    return apply(_einsum, operands, subscripts)
