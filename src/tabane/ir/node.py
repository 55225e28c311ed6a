"""Primitives, and the expression nodes that applying one makes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tabane import ir
from tabane.ir.types import DType, Shape, Type

Operand: TypeAlias = "Node | float"

PRIMITIVES: dict[str, Primitive] = {}
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Primitive:
    """Everything that is known about one operator. Rules take the operands, then the static parameters by name.

    Attributes:
        infer: operand Types to the result's Type, or to a list of them. Raises on a misfit.
        reference: the NumPy rule, which defines the meaning.
        gradient: `(cotangent, result, *operands)` to one cotangent or None per operand. With several results the
            first two are tuples, and unused results have None for a cotangent. None: no gradient passes.
        batch: `(size, batched, *operands)` to the result with a leading axis of `size`. `batched` says which
            operands have that axis; at least one does.
        simplify: a cheaper equivalent node, or None.
        expansion: the same function composed of other primitives. It supplies a missing gradient.
        heavy: whether the result is worth keeping for the backward pass, instead of being recomputed.
        marker: it exists only for a transform to see, and devices run its expansion.
        transient: its result is never kept for the backward pass, which makes it again just before it is read.
        collective: other ranks take part, so it must not wait for a read that only one of them may make.
        listed: whether it is in PRIMITIVES, which holds those that one process can test by themselves.
    """

    name: str
    infer: Callable[..., Any]
    reference: Callable[..., Any]
    gradient: Callable[..., Sequence[Node | None]] | None = None
    batch: Callable[..., Any] | None = None
    simplify: Callable[..., Node | None] | None = None
    expansion: Callable[..., Any] | None = None
    heavy: bool = False
    marker: bool = False
    transient: bool = False
    collective: bool = False
    listed: bool = True

    def __post_init__(self) -> None:
        if self.listed:
            PRIMITIVES[self.name] = self

    def __call__(self, *operands: Node, **params: Any) -> Node:
        """Applies the primitive. Where it has several results, they are the `results` of the returned node."""
        return self.bind(operands, params, self.infer(*[x.type for x in operands], **params))

    def bind(self, operands: tuple[Node, ...], params: dict[str, Any], type: Type | list[Type]) -> Node:
        """Applies the primitive to operands that are known to fit."""
        if self.simplify and (simpler := self.simplify(*operands, **params)):
            return simpler
        return Node(self, operands, params, type)

    def __repr__(self) -> str:
        return self.name


class Node:
    """An immutable expression. Its operators broadcast, but never change a dtype."""

    __slots__ = ("operands", "params", "primitive", "results", "serial", "type")

    def __init__(
        self, primitive: Primitive | None, operands: tuple[Node, ...], params: dict[str, Any], type: Type | list[Type]
    ) -> None:
        self.primitive = primitive  # None for an input
        self.operands = operands
        self.params = params
        self.serial = next(_serials)  # creation order is a topological order
        self.results: tuple[Node, ...] = ()
        if isinstance(type, list):
            self.results = tuple(Node(result, (self,), {"index": i}, each) for i, each in enumerate(type))
            type = type[0]
        self.type = type

    def rebuilt(self, operands: tuple[Node, ...]) -> Node:
        """The same operation on other operands of the same types."""
        assert self.primitive is not None
        if self.primitive is result:
            index: int = self.params["index"]
            return operands[0].results[index]
        return self.primitive.bind(operands, self.params, [x.type for x in self.results] or self.type)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def mT(self) -> Node:
        return ir.moveaxis(self, self.ndim - 1, self.ndim - 2)

    def astype(self, dtype: DType) -> Node:
        return self if dtype == self.type.dtype else ir.cast(self, dtype=dtype)

    def reshape(self, *shape: int) -> Node:
        return ir.reshape(self, shape=shape)

    def __add__(self, other: Operand) -> Node:
        return ir.add(self, other)

    def __radd__(self, other: float) -> Node:
        return ir.add(other, self)

    def __sub__(self, other: Operand) -> Node:
        return ir.subtract(self, other)

    def __rsub__(self, other: float) -> Node:
        return ir.subtract(other, self)

    def __mul__(self, other: Operand) -> Node:
        return ir.multiply(self, other)

    def __rmul__(self, other: float) -> Node:
        return ir.multiply(other, self)

    def __truediv__(self, other: Operand) -> Node:
        return ir.divide(self, other)

    def __rtruediv__(self, other: float) -> Node:
        return ir.divide(other, self)

    def __matmul__(self, other: Node) -> Node:
        return ir.matrix_product(self, other)

    def __neg__(self) -> Node:
        return ir.negative(self)

    def __abs__(self) -> Node:
        return ir.absolute(self)

    def __lt__(self, other: Operand) -> Node:
        return ir.less(self, other)

    def __le__(self, other: Operand) -> Node:
        return ir.less_equal(self, other)

    def __gt__(self, other: Operand) -> Node:
        return ir.less(other, self)

    def __ge__(self, other: Operand) -> Node:
        return ir.less_equal(other, self)

    def __and__(self, other: Operand) -> Node:
        return ir.bitwise_and(self, other)

    def __or__(self, other: Operand) -> Node:
        return ir.bitwise_or(self, other)

    def __xor__(self, other: Operand) -> Node:
        return ir.bitwise_xor(self, other)

    def __invert__(self) -> Node:
        return ir.invert(self)

    def __lshift__(self, other: Operand) -> Node:
        return ir.left_shift(self, other)

    def __rshift__(self, other: Operand) -> Node:
        return ir.right_shift(self, other)

    def __repr__(self) -> str:
        return f"<{self.primitive or 'input'} {self.type}>"


def placeholder(type: Type) -> Node:
    """A node that stands for an input."""
    return Node(None, (), {}, type)


result = Primitive("result", infer=lambda x, index: x, reference=lambda results, index: results[index])
