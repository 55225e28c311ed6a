"""Tensors that collect a gradient, and the mutable pointers to immutable values: Parameters and buffers."""

from __future__ import annotations

import weakref
from typing import Any, Never, Self, cast

from tabane.ir import Node, Program
from tabane.ir.errors import DTypeError, ShapeError, TraceError
from tabane.ir.types import FLOATS, DType, widened
from tabane.tensors import functions
from tabane.tensors.core import Tensor
from tabane.tensors.graph import Value, new_value
from tabane.tensors.hooks import Hook
from tabane.tensors.kinds import Kind
from tabane.tensors.modes import current_modes
from tabane.tensors.recording import apply_stored, converted, wrap
from tabane.tensors.sharing import Sharing, refuse_split
from tabane.tensors.tracing import Trace, current_trace
from tabane.transforms.custom import custom_gradient

# Buffers' values that were assigned lazily. The next optimizer step computes them along with its update.
unsettled: weakref.WeakSet[Value] = weakref.WeakSet()


class Leaf(Tensor):
    """A Tensor at which backward passes end, adding to its `grad`."""

    __slots__ = ("_grad", "sharing")

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        if tracing := current_modes().tracing:
            raise TraceError(f"a {type(self).__name__} cannot be created inside {tracing}; create it outside.")
        value = functions.asarray(data)._value
        self._grad: Tensor | None = None
        self.sharing: Sharing | None = None
        self._adopt(converted(value, self._tracked(value.kind, requires_grad), False))

    def _adopt(self, value: Value) -> None:
        value.owner = weakref.ref(self)
        self._value = value

    @staticmethod
    def _tracked(kind: Kind, requires_grad: bool) -> Kind:
        if requires_grad and kind.dtype not in FLOATS:
            raise DTypeError(f"only floats can require a gradient, got {kind.dtype}; convert with astype().")
        return kind.but(tracked=bool(requires_grad))

    def _fitted(self, action: str, data: Any, dtype: DType, tracked: bool) -> Value:
        kind = self._value.kind
        given = (data if isinstance(data, Tensor) else functions.tensor(data, dtype, kind.device))._value
        if given.kind.batch != kind.batch:
            raise ShapeError(f"{action} needs one value, got a hidden batch of {given.kind.batch}; use batch_mean().")
        if given.kind.shape != kind.shape:
            raise ShapeError(f"{action} needs shape {kind.shape}, got {given.kind.shape}.")
        return converted(given, kind.but(dtype=dtype, tracked=tracked), False)

    @property
    def grad(self) -> Tensor | None:
        """The accumulated gradient, in float32 or wider, or None."""
        if current_trace():
            raise TraceError(
                "a compiled function cannot read .grad, which changes between calls; pass it as an argument."
            )
        return self._grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if current_modes().tracing:
            raise TraceError(f".grad cannot be set inside {current_modes().tracing}; return the value instead.")
        held = self.sharing.held(cast("Variable", self)) if self.sharing and gradient is not None else None
        like = self if held is None else held
        self._grad = None if gradient is None else wrap(like._fitted("grad", gradient, widened(self.dtype), False))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.detach(), self.requires_grad)


def _restore(cls: type[Leaf], value: Tensor, requires_grad: bool) -> Leaf:
    leaf = object.__new__(cls)
    Leaf.__init__(leaf, value, requires_grad)
    return leaf


class Variable(Leaf):
    """A mutable pointer to a value, such as a Module's buffer. Results already computed from it never change."""

    __slots__ = ("_is_retired",)

    def __init__(self, data: Any, requires_grad: bool = False) -> None:
        super().__init__(data, requires_grad)
        if self.batch_size is not None:
            raise ShapeError(
                f"a {type(self).__name__} is shared by all examples, got a hidden batch of {self.batch_size}."
            )

    def assign(self, data: Any) -> Self:
        """Points to `data`, converted to this dtype and device. No gradient flows through an assignment."""
        value = data._value if self._can_adopt(data) else self._fitted("assign", data, self.dtype, self.requires_grad)
        if tracing := current_modes().tracing:
            trace = current_trace()
            if trace is None or tracing != "tb.compile":
                raise TraceError(f"assign() cannot be used inside {tracing}; return the value instead.")
            trace.assigned[self] = value
            if self.requires_grad:
                value = apply_stored(_credited_to, [value, trace.before[self]], value.kind, True)
            value.owner = weakref.ref(self)
            trace.now[self] = value
            return self
        if value.data is None and not self.requires_grad:
            unsettled.add(value)
        self._adopt(self.sharing.assigned(self, value) if self.sharing else value)
        return self

    def _point_to(self, x: Tensor) -> None:
        """`assign`, without telling the ranks' Sharing."""
        self._adopt(self._fitted("assign", x, self.dtype, self.requires_grad))

    @property
    def held(self) -> Variable | None:
        """What this rank's optimizer updates: the Variable itself, unless `tb.parallel.shard` has split it."""
        return self.sharing.held(self) if self.sharing else self

    def _can_adopt(self, data: Any) -> bool:
        """A pending result that fits as it is needs no call to copy it."""
        if type(data) is not Tensor or self.requires_grad or current_modes().tracing:
            return False
        return data._value.kind is self._value.kind and data._value.data is None and data._value.owner is None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or unfreezes. A frozen weight costs no gradient and no optimizer state."""
        if bool(requires_grad) != self.requires_grad:
            self._replace(self._tracked(self._value.kind, requires_grad))
            self._is_retired = False
        return self

    def retire_(self) -> None:
        """Freezes a weight that has finished learning. It is still saved with those that are trained."""
        self.requires_grad_(False)._is_retired = True

    @property
    def is_trained(self) -> bool:
        """Whether it requires a gradient, or did until it was retired."""
        return self.requires_grad or getattr(self, "_is_retired", False)

    def convert_(self, dtype: Any = None, device: Any = None) -> Self:
        """Changes the dtype or device in place, and the gradient's with it."""
        refuse_split("a change of dtype or device after shard()", [self])
        target = self.detach().astype(dtype or self.dtype).to(device or self.device)
        self._replace(self._tracked(target._value.kind, self.requires_grad))
        self.grad = self._grad
        return self

    def _replace(self, kind: Kind) -> None:
        if tracing := current_modes().tracing:
            raise TraceError(f"a {type(self).__name__} cannot be frozen or converted inside {tracing}.")
        is_elsewhere = self._value.data is None and self._value.call is None  # on other ranks
        self._adopt(new_value(kind) if is_elsewhere else converted(self._value, kind, False))

    @property
    def requires_grad(self) -> bool:
        return self._value.kind.tracked

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def _in_place(self, other: Any) -> Never:
        raise TypeError(
            f"an operator such as += would rebind the name and leave the {type(self).__name__} unchanged; "
            "use p.assign(p + v) to change it, or y = p + v for a new tensor."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _in_place


def _credited_to(new: Node, old: Node, kind: Kind) -> Node:
    """`new`, whose gradient goes to `old`: a Parameter's old value is a compiled call's only way to its `grad`."""
    identity = Program.trace(lambda g: g, [new.type])
    return custom_gradient(new, old, count=1, backward=identity).results[0]


_slot = vars(Tensor)["_value"]


def _seen_from(trace: Trace | None, variable: Variable) -> Value:
    if trace is None:
        stored: Value = _slot.__get__(variable)
        return stored
    if variable not in trace.now:
        trace.now[variable] = trace.before[variable] = _seen_from(trace.outer, variable)
    return trace.now[variable]


# A trace has its own view of each Variable, so other threads neither see its assignments nor disturb its reads.
private_variables = Hook(Variable, "_value", property(lambda self: _seen_from(current_trace(), self), _slot.__set__))


class Parameter(Variable):
    """A trainable Variable."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)
