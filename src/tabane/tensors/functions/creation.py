"""Making tensors, and converting them."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from tabane import ir
from tabane.devices import get_device
from tabane.ir import Node
from tabane.ir.errors import DeviceError, DTypeError, ShapeError
from tabane.ir.types import FLOATS, INTEGERS, DType, Shape, float64, int64
from tabane.runtime.device import Device
from tabane.tensors import modes, variables
from tabane.tensors.core import Tensor
from tabane.tensors.dtypes import as_dtype
from tabane.tensors.functions.arguments import integer, result_dtype, shape_of, size_of
from tabane.tensors.kinds import kind_of
from tabane.tensors.modes import current_modes
from tabane.tensors.numbers import TracedNumber
from tabane.tensors.operands import as_value, holds_tensors, host_array, upload
from tabane.tensors.recording import apply, converted, wrap

Place = str | Device | None


def created(rule: Any, operands: tuple[Any, ...], device: Place, *statics: Any) -> Tensor:
    """Applies a rule that may have no Tensor among its operands to tell the device."""
    if device is None:
        return apply(rule, operands, *statics)
    with modes.device(device):
        return apply(rule, operands, *statics)


def float_or(dtype: Any) -> DType:
    return current_modes().float_dtype if dtype is None else as_dtype(dtype)


def optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def tensor(data: Any, dtype: Any = None, device: Place = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data`. Python floats and float64 arrays become float32, unless `dtype` says otherwise."""
    if isinstance(data, Tensor) or type(data) is TracedNumber or holds_tensors(data):
        x = stop_gradient(asarray(data, dtype, device))
    else:
        array = host_array(data)
        dtype = float_or(dtype) if dtype is not None or array.dtype == float64 else array.dtype
        if dtype in INTEGERS and isinstance(data, int | list | tuple | range):
            array = np.asarray(data, dtype)  # exact, and raises OverflowError for a Python integer that does not fit
        x = wrap(
            upload(array, kind_of(array.shape, dtype, current_modes().device if device is None else get_device(device)))
        )
    return variables.Leaf(x) if requires_grad else x


def asarray(data: Any, dtype: Any = None, device: Place = None) -> Tensor:
    """Like `tensor`, but Tensors, and lists of them, keep their gradients."""
    if type(data) is TracedNumber:
        return full((), data, dtype, device)
    if not isinstance(data, Tensor):
        if not holds_tensors(data):
            return tensor(data, dtype, device)
        data = wrap(as_value(data))
    x: Tensor = data if dtype is None else astype(data, dtype)
    return x if device is None else to_device(x, device)


def _astype(x: Node, dtype: DType) -> Node:
    return x.astype(dtype)


def astype(x: Any, dtype: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return asarray(x, dtype)
    dtype = as_dtype(dtype)
    return wrap(x._value) if x.dtype == dtype else apply(_astype, (x,), dtype)


def to_device(x: Tensor, device: str | Device) -> Tensor:
    if isinstance(device, np.dtype | type):
        raise DeviceError("to() takes a device; change the dtype with x.astype(dtype).")
    kind = x._value.kind
    if (target := get_device(device)) is kind.device:
        return wrap(x._value)
    return wrap(converted(x._value, kind.but(device=target, tracked=False), current_modes().grad))


def stop_gradient(x: Any) -> Tensor:
    """The same value, through which no gradient flows."""
    value = asarray(x)._value
    return wrap(converted(value, value.kind.but(tracked=False), False) if value.kind.tracked or value.owner else value)


def _filled(shape: Shape, value: int, dtype: DType) -> Node:
    return ir.full(shape, value, dtype)


def zeros(shape: Any, dtype: Any = None, device: Place = None) -> Tensor:
    return created(_filled, (), device, shape_of("zeros", shape), 0, float_or(dtype))


def ones(shape: Any, dtype: Any = None, device: Place = None) -> Tensor:
    return created(_filled, (), device, shape_of("ones", shape), 1, float_or(dtype))


def operand(x: Any, dtype: DType | None, device: Place) -> Any:
    """A number as it is. Anything else as a Tensor of `dtype`, so that float64 data is not rounded on the way."""
    return x if isinstance(x, int | float | np.generic) else asarray(x, dtype, device)


def _full(value: Node, shape: Shape, dtype: DType | None) -> Node:
    if ir.broadcast_shapes("full", value.shape, shape) != shape:
        raise ShapeError(f"full needs a value that broadcasts to {shape}, got {value.shape}.")
    return ir.broadcast(value.astype(result_dtype(value) if dtype is None else dtype), shape=shape)


def full(shape: Any, fill_value: Any, dtype: Any = None, device: Place = None) -> Tensor:
    dtype = optional_dtype(dtype)
    return created(_full, (operand(fill_value, dtype, device),), device, shape_of("full", shape), dtype)


def _filled_like(like: Node, value: int, dtype: DType) -> Node:
    return ir.full(like.shape, value, dtype)


def _like(x: Any, value: int, dtype: Any) -> Tensor:
    x = asarray(x)
    dtype = x.dtype if dtype is None else as_dtype(dtype)
    if x.batch_size is not None:
        return apply(_filled_like, (x,), value, dtype)
    # Not an operand, so that reading the result does not compute `x`.
    return created(_filled, (), None if x.device is current_modes().device else x.device, x.shape, value, dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return _like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return _like(x, 1, dtype)


def _full_like(like: Node, value: Node) -> Node:
    return _full(value, like.shape, like.dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    return apply(_full_like, (zeros_like(x, dtype), fill_value))


def _arange(start: Node, step: Node, count: int, dtype: DType | None) -> Node:
    working = float64 if FLOATS & {start.dtype, step.dtype} else int64
    steps = start.astype(working) + ir.iota(size=count).astype(working) * step.astype(working)
    return steps.astype(result_dtype(start, step) if dtype is None else dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: Place = None) -> Tensor:
    if stop is None:
        start, stop = 0, start
    start, stop, step = (x.item() if isinstance(x, Tensor | np.generic) else x for x in (start, stop, step))
    if step == 0 or not all(abs(x) < math.inf for x in (start, stop, step)):
        raise ValueError(f"arange needs finite bounds and a step other than 0, got {start}, {stop} and {step}.")
    if any(isinstance(x, float) for x in (start, stop, step)):
        start, count = start + 0.0, math.ceil((stop - start) / step)
    else:
        count = operator.index(-((start - stop) // step))
    return created(_arange, (start, step), device, max(count, 0), optional_dtype(dtype))


def _linspace(start: Node, stop: Node, count: int, endpoint: bool, dtype: DType | None) -> Node:
    dtype = result_dtype(start, stop, floating=True) if dtype is None else dtype
    each = ir.broadcast_shapes("linspace", start.shape, stop.shape)
    start, stop = start.astype(float64), stop.astype(float64)
    steps = ir.iota(size=count).reshape(count, *(1,) * len(each))
    points = start + steps.astype(float64) * ((stop - start) / max(count - endpoint, 1))
    if endpoint and count > 1:
        points = ir.where(ir.equal(steps, count - 1), stop, points)
    return (ir.floor(points) if dtype in INTEGERS else points).astype(dtype)


def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None, device: Place = None
) -> Tensor:
    """`num` evenly spaced points along a new first axis. With `endpoint`, the last is exactly `stop`."""
    dtype = optional_dtype(dtype)
    bounds = tuple(operand(x, None if dtype is None else float64, device) for x in (start, stop))
    return created(_linspace, bounds, device, size_of("linspace", num, "count"), bool(endpoint), dtype)


def _one_hot(indices: Node, classes: int, dtype: DType, ignore: int | None) -> Node:
    if indices.dtype not in INTEGERS:
        raise DTypeError(f"one_hot needs integer indices, got {indices.dtype}; convert them with astype(tb.int64).")
    checked = ir.check_index(indices, size=classes, wrap=False, ignore=ignore)
    return ir.equal(checked.reshape(*indices.shape, 1), ir.iota(size=classes)).astype(dtype)


def one_hot(indices: Any, num_classes: int, dtype: Any = None, *, ignore: int | None = None) -> Tensor:
    """A new last axis that is 1 at each index. Indices out of range raise; `ignore` gives a row of zeros."""
    ignore = None if ignore is None else integer("one_hot", ignore, "index to ignore")
    return apply(_one_hot, (indices,), size_of("one_hot", num_classes, "number of classes"), float_or(dtype), ignore)
