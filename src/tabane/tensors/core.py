"""The Tensor class. Its methods are the array functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Never

import numpy as np

from tabane.ir.errors import GradientError, ShapeError, TraceError
from tabane.ir.types import FLOATS, INTEGERS, Array, DType, Shape, widened
from tabane.runtime.device import Device
from tabane.runtime.queue import queue
from tabane.tensors.graph import Value
from tabane.tensors.modes import current_modes
from tabane.tensors.tracing import current_trace
from tabane.tensors.trees import leaves, tree_map
from tabane.tensors.waiting import compute

Axes = int | Sequence[int] | None
_DLPACK_CPU = 1
_READ_NO_ELEMENTS = (np.empty_like, np.ones_like, np.zeros_like)


def _instead(name: str, replacement: str) -> property:
    def refuse(self: Tensor, *value: object) -> Never:
        raise AttributeError(f"a Tensor has no .{name}; use {replacement}.")

    return property(refuse, refuse)


def _keepdims_by_position(name: str, axis: Axes, flag: bool) -> TypeError:
    return TypeError(
        f"the argument after {name}'s axis is a dtype, as in NumPy; use x.{name}({axis}, keepdims={flag})."
    )


def _refuse_lost_gradient(name: str, operands: Any, result: Any) -> None:
    """Raises if NumPy's function `name` has made floats from a tensor whose gradient is being recorded."""
    if not (current_modes().grad and any(isinstance(x, Tensor) and x.requires_grad for x in leaves(operands))):
        return
    dtypes = [np.asarray(x).dtype for x in leaves(result) if isinstance(x, np.ndarray | np.generic | float)]
    if any(dtype in FLOATS or dtype.kind in "fc" for dtype in dtypes):
        ours = "abs" if name == "absolute" else name
        replacement = f"tb.{ours}" if ours in functions.__all__ else "tb. functions"
        raise GradientError(
            f"NumPy's {name} got a tensor that requires a gradient, and none can flow through an array; "
            f"use {replacement}, or pass x.detach() if only the value is wanted."
        )


class Tensor:
    """A lazy, immutable array. Its shape, dtype and device are known at once; its value when it is read."""

    __slots__ = ("__weakref__", "_value")
    __array_priority__ = 1000  # `array + tensor` is a Tensor
    __hash__ = object.__hash__
    _value: Value

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a Tensor with tb.tensor(data), or with a function such as tb.zeros(shape).")

    @property
    def shape(self) -> Shape:
        """One example's shape, without the hidden batch axis."""
        return self._value.kind.shape

    @property
    def dtype(self) -> DType:
        return self._value.kind.dtype

    @property
    def device(self) -> Device:
        device = self._value.kind.device
        assert device is not None
        return device

    @property
    def ndim(self) -> int:
        return len(self._value.kind.shape)

    @property
    def size(self) -> int:
        return math.prod(self._value.kind.shape)

    @property
    def batch_size(self) -> int | None:
        """The length of the hidden batch axis, or None."""
        return self._value.kind.batch

    @property
    def requires_grad(self) -> bool:
        return self._value.kind.tracked

    @property
    def grad(self) -> Tensor | None:
        """Only Parameters and tensors made with `requires_grad=True` collect a gradient."""
        return None

    def _computed(self) -> Value:
        value = self._value
        if current_trace():
            raise TraceError(
                "a compiled function cannot read a tensor's value (item, numpy, if, ...), because it runs only once; "
                "use tb.where in place of a branch, read the value outside, or remove @tb.compile."
            )
        if value.data is None:
            compute((value,))
        return value

    def numpy(self) -> Array:
        """A copy of the value. A hidden batch axis shows as the leading one."""
        value = self._computed()
        array: Array = value.data.view(value.kind.type).copy()
        return array

    def tolist(self) -> Any:
        return self.numpy().astype(widened(self.dtype), copy=False).tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        kind = self._value.kind
        if kind.batch is not None:
            raise ShapeError(
                f"item() needs one value, got a hidden batch of {kind.batch}; use batch_mean() or numpy()."
            )
        if kind.shape and self.size != 1:
            raise ShapeError(f"only a tensor with one element is a number or a truth value, got shape {kind.shape}.")
        return self._computed().data.view(kind.type).item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A read-only view, unless a copy is asked for."""
        value = self._computed()
        return np.array(value.data.export(value.kind.type), dtype, copy=copy)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's own functions read the value, and return arrays."""
        eval(args, kwargs)
        arrays, options = tree_map(lambda x: np.asarray(x) if isinstance(x, Tensor) else x, (args, kwargs))
        result = getattr(function, "_implementation", function)(*arrays, **options)
        if function not in _READ_NO_ELEMENTS:
            _refuse_lost_gradient(function.__name__, (args, kwargs), result)
        return result

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        """Sees a ufunc's result. With `__array_ufunc__`, `array + tensor` could not be told from `np.add`."""
        name, operands = (context[0].__name__, context[1]) if context else ("ufunc", self)
        _refuse_lost_gradient(name, operands, array)
        return array[()] if return_scalar else array

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Exports a copy, since consumers may write to it. With `copy=False` it shares memory, marked read-only."""
        return dlpack.export(np.asarray(self) if copy is False else self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self.device.name, self.batch_size is not None)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype not in INTEGERS or self.shape:
            raise TypeError(f"only an integer scalar can be an index or a size, got {self._value.kind.type}.")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        name = "tensor" if type(self).__name__ in ("Tensor", "Leaf") else type(self).__name__
        try:
            array = self.numpy()
            shown = array.astype(widened(self.dtype)) if self.dtype in FLOATS else array
            text = np.array2string(shown, separator=", ", prefix=f"{name}(")
        except TraceError:
            text = f"<traced>, shape={self.shape}"
        batch = "" if self.batch_size is None else f", batch_size={self.batch_size}"
        return f"{name}({text}, dtype={self.dtype}{batch}{', requires_grad=True' if self.requires_grad else ''})"

    def backward(self, gradient: Any = None, retain_graph: bool = False, create_graph: bool = False) -> None:
        """Adds this scalar's gradient to the `grad` of every leaf that it depends on, and releases the tape."""
        backward.backward(self, gradient, retain_graph, create_graph)

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        return functions.stop_gradient(self)

    def astype(self, dtype: Any) -> Tensor:
        return functions.astype(self, dtype)

    def to(self, device: str | Device) -> Tensor:
        return functions.to_device(self, device)

    def unbatched(self) -> Tensor:
        """Shows the hidden batch axis as the leading one."""
        return batching.unbatched(self, "unbatched()")

    def batch_sum(self) -> Tensor:
        return batching.unbatched(self, "batch_sum()").sum(0)

    def batch_mean(self) -> Tensor:
        return batching.unbatched(self, "batch_mean()").mean(0)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, element: Any) -> bool:
        return bool((self == element).any())

    def __getitem__(self, index: Any) -> Tensor:
        return functions.get_item(self, index)

    def __setitem__(self, index: Any, value: Any) -> Never:
        raise TypeError("a Tensor is immutable; use x = x.at[i].set(v), or p.assign(p.at[i].set(v)) for a Parameter.")

    @property
    def at(self) -> functions.Indexer:
        """Indexed updates: `x.at[i].set(v)`, `.add(v)`, `.max(v)` and `.min(v)` return a new tensor."""
        return functions.Indexer(self)

    @property
    def T(self) -> Tensor:
        return functions.transpose(self)

    @property
    def mT(self) -> Tensor:
        return functions.swapaxes(self, -1, -2)

    def reshape(self, *shape: Any) -> Tensor:
        return functions.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        if len(axes) == 2 and (self.ndim != 2 or axes[0] in (0, -2)):
            raise ShapeError(
                f"transpose takes a permutation of all axes, as in NumPy, got {axes} for shape {self.shape}; "
                f"to exchange two axes use x.swapaxes{axes}."
            )
        return functions.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return functions.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Tensor:
        return functions.squeeze(self, axis)

    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        return functions.flatten(self, start, end)

    def ravel(self) -> Tensor:
        return functions.flatten(self)

    def repeat(self, repeats: Any, *positional: Any, axis: int | None = None) -> Tensor:
        if axis is None and not positional and (self.ndim < 2 or not isinstance(repeats, int | np.integer)):
            raise TypeError(
                "x.repeat(n) repeats each element in NumPy but the whole tensor in PyTorch; "
                "use x.repeat(n, axis=0) for the one, or tb.tile(x, n) for the other."
            )
        return functions.repeat(self, repeats, *positional, axis=axis)

    def take(self, indices: Any, axis: int | None = None) -> Tensor:
        return functions.take(self, indices, axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return functions.diagonal(self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return functions.trace(self, offset, axis1, axis2)

    def dot(self, other: Any) -> Tensor:
        return functions.dot(self, other)

    def norm(self, ord: float | str | None = None, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.norm(self, ord, axis, keepdims=keepdims)

    def argsort(self, *positional: Any, axis: int | None = -1, descending: bool = False) -> Tensor:
        return functions.argsort(self, *positional, axis=axis, descending=descending)

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        if type(dtype) is bool:
            raise _keepdims_by_position("sum", axis, dtype)
        return functions.sum(self, axis, dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        if type(dtype) is bool:
            raise _keepdims_by_position("prod", axis, dtype)
        return functions.prod(self, axis, dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        if type(dtype) is bool:
            raise _keepdims_by_position("mean", axis, dtype)
        return functions.mean(self, axis, dtype, keepdims=keepdims)

    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return functions.var(self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return functions.std(self, axis, ddof=ddof, keepdims=keepdims)

    def max(self, *positional: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return functions.max(self, *positional, axis=axis, keepdims=keepdims)

    def min(self, *positional: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return functions.min(self, *positional, axis=axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return functions.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return functions.argmin(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return functions.all(self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        return functions.cumsum(self, axis)

    def cumprod(self, axis: int | None = None) -> Tensor:
        return functions.cumprod(self, axis)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return functions.clip(self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        return functions.round(self, decimals)

    def abs(self) -> Tensor:
        return functions.abs(self)

    def exp(self) -> Tensor:
        return functions.exp(self)

    def log(self) -> Tensor:
        return functions.log(self)

    def sqrt(self) -> Tensor:
        return functions.sqrt(self)

    def tanh(self) -> Tensor:
        return functions.tanh(self)

    def sigmoid(self) -> Tensor:
        return functions.sigmoid(self)

    def relu(self) -> Tensor:
        return functions.relu(self)

    def __neg__(self) -> Tensor:
        return functions.negative(self)

    def __pos__(self) -> Tensor:
        return functions.astype(self, self.dtype)

    def __abs__(self) -> Tensor:
        return functions.abs(self)

    def __invert__(self) -> Tensor:
        return functions.invert(self)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else functions.equal(self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else functions.not_equal(self, other)

    def __lt__(self, other: Any) -> Tensor:
        return functions.less(self, other)

    def __le__(self, other: Any) -> Tensor:
        return functions.less_equal(self, other)

    def __gt__(self, other: Any) -> Tensor:
        return functions.greater(self, other)

    def __ge__(self, other: Any) -> Tensor:
        return functions.greater_equal(self, other)

    def __add__(self, other: Any) -> Tensor:
        return functions.add(self, other)

    def __radd__(self, other: Any) -> Tensor:
        return functions.add(other, self)

    def __sub__(self, other: Any) -> Tensor:
        return functions.subtract(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return functions.subtract(other, self)

    def __mul__(self, other: Any) -> Tensor:
        return functions.multiply(self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return functions.multiply(other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return functions.divide(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return functions.divide(other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return functions.floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return functions.floor_divide(other, self)

    def __mod__(self, other: Any) -> Tensor:
        return functions.remainder(self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return functions.remainder(other, self)

    def __pow__(self, other: Any) -> Tensor:
        return functions.power(self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return functions.power(other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return functions.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return functions.matmul(other, self)

    def __and__(self, other: Any) -> Tensor:
        return functions.bitwise_and(self, other)

    def __rand__(self, other: Any) -> Tensor:
        return functions.bitwise_and(other, self)

    def __or__(self, other: Any) -> Tensor:
        return functions.bitwise_or(self, other)

    def __ror__(self, other: Any) -> Tensor:
        return functions.bitwise_or(other, self)

    def __xor__(self, other: Any) -> Tensor:
        return functions.bitwise_xor(self, other)

    def __rxor__(self, other: Any) -> Tensor:
        return functions.bitwise_xor(other, self)

    def __lshift__(self, other: Any) -> Tensor:
        return functions.left_shift(self, other)

    def __rlshift__(self, other: Any) -> Tensor:
        return functions.left_shift(other, self)

    def __rshift__(self, other: Any) -> Tensor:
        return functions.right_shift(self, other)

    def __rrshift__(self, other: Any) -> Tensor:
        return functions.right_shift(other, self)

    view = _instead("view", "x.reshape(shape)")
    permute = _instead("permute", "x.transpose(axes)")
    data = _instead("data", "x.detach() to read it, or p.assign(value) to change a Parameter")
    unsqueeze = _instead("unsqueeze", "x[:, None] or tb.expand_dims(x, axis)")
    expand = _instead("expand", "tb.broadcast_to(x, shape)")
    chunk = _instead("chunk", "tb.split(x, sections, axis)")
    sort = _instead("sort", "tb.sort(x, axis=axis)")
    nonzero = _instead("nonzero", "tb.nonzero(x), which gives one tensor of indices for each axis")
    gather = _instead("gather", "tb.take_along_axis(x, indices, axis)")
    clamp = _instead("clamp", "x.clip(min, max)")
    masked_fill = _instead("masked_fill", "tb.where(mask, value, x)")
    numel = _instead("numel", "x.size")
    dim = _instead("dim", "x.ndim")
    clone = _instead("clone", "x itself, which never changes, or p.detach() for a Parameter's present value")
    contiguous = _instead("contiguous", "x itself: the compiler chooses layouts")


def eval(*tensors: Any) -> None:
    """Computes tensors, or nested lists and dicts of them, now and together. The results are remembered."""
    if current_trace():
        raise TraceError("a compiled function cannot compute values; call tb.eval on its result.")
    compute([x._value for x in leaves(tensors) if isinstance(x, Tensor)])
    queue.synchronize()


def _restore(array: Array, device: str, is_batched: bool) -> Tensor:
    x = functions.tensor(array, array.dtype, device)
    return batching.batched(x) if is_batched else x


# These build on the class above.
from tabane.tensors import functions  # noqa: E402, I001
from tabane.tensors import backward, batching, dlpack  # noqa: E402
