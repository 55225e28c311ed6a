"""Overlap: outside work begins as early as it can and is waited for as late as it can, a bounded number at a time."""

from __future__ import annotations

from tabane.compiler.kernels import Kernel, Whole
from tabane.ir import Primitive, effects


def _is(kernel: Kernel, primitive: Primitive) -> bool:
    return isinstance(kernel, Whole) and kernel.node.primitive is primitive


def _feeds(earlier: Kernel, later: Kernel) -> bool:
    return not {view.storage for view in earlier.writes()}.isdisjoint(view.storage for view in later.reads())


def overlapped(kernels: list[Kernel]) -> list[Kernel]:
    """Each may begin where the one before it did, which prefetches, and may end where the second after it begins."""
    begins = [i for i, kernel in enumerate(kernels) if _is(kernel, effects.begin)]
    places = [(i, 0, i) for i in range(len(kernels))]
    for number, at in enumerate(begins):
        end = next(i for i in range(at + 1, len(kernels)) if _feeds(kernels[at], kernels[i]))
        floor = begins[number - 1] if number else -1
        ceiling = begins[number + 2] if number + 2 < len(begins) else len(kernels)
        after = next((i for i in range(at - 1, floor, -1) if _feeds(kernels[i], kernels[at])), floor)
        before = next((i for i in range(end + 1, ceiling) if _feeds(kernels[end], kernels[i])), max(ceiling, end + 1))
        # What takes another's result straight on stays where it is, behind that one's end.
        is_chained = any(_is(x, effects.finish) and _feeds(x, kernels[at]) for x in kernels[:at])
        places[at] = places[at] if is_chained else (after, 1, at)
        places[end] = before - 1, 2, end
    return [kernel for _, kernel in sorted(zip(places, kernels), key=lambda pair: pair[0])]
