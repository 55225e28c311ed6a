"""The marker that attaches a user's gradient rule to values."""

from __future__ import annotations

from collections.abc import Sequence

from tabane import ir
from tabane.ir import Node, Primitive, Program
from tabane.transforms.vmap import vmap


def _gradient(
    g: Sequence[Node | None], y: Sequence[Node], *operands: Node, count: int, backward: Program
) -> list[Node | None]:
    residuals = operands[count + len(backward.outputs) :]
    seeds = [seed or ir.full_like(out, 0) for seed, out in zip(g, y)]
    return [*g, *backward(*seeds, *residuals), *[None] * len(residuals)]


def _batch(size: int, batched: Sequence[bool], *operands: Node, count: int, backward: Program) -> Sequence[Node]:
    first_residual = count + len(backward.outputs)
    mapped = vmap(backward, size, (True,) * count + tuple(batched[first_residual:]))
    leading = ir.all_batched(size, batched, operands[:first_residual])
    return custom_gradient(*leading, *operands[first_residual:], count=count, backward=mapped).results


def _outputs(*operands: object, count: int, backward: Program) -> list[object]:
    return list(operands[:count])


# Operands: `count` outputs, then arguments, then residuals. The results are the outputs, unchanged. Their
# cotangents go on to the outputs, and also through `backward(*cotangents, *residuals)` to the arguments.
custom_gradient: Primitive = Primitive(
    "custom_gradient", _outputs, _outputs, _gradient, _batch, expansion=_outputs, marker=True
)
