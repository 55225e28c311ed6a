"""Bad input raises at the call, with the function's name and the actual shapes or the remedy."""

import re

import numpy as np
import pytest

import tabane as tb
from tabane import DTypeError, ShapeError
from tabane.tensors.variables import Parameter

COLLISIONS = [
    *[(f"tb.{name}(x, 0)", TypeError, f"{name}(x, axis=0)") for name in ("max", "min", "sort", "argsort")],
    ("x.max(1)", TypeError, "tb.maximum"),
    ("x.sort(1)", AttributeError, "tb.sort"),
    ("x.repeat(2, 1)", TypeError, "repeat(x, repeats, axis=0); tb.tile"),
    ("x.repeat((2, 1))", TypeError, "tb.tile"),
    ("v.repeat(2)", TypeError, "tb.tile"),
    ("x.transpose(0, 1)", ShapeError, "x.swapaxes(0, 1)"),
    ("x.transpose(-2, -1)", ShapeError, "x.swapaxes(-2, -1)"),
    ("x[None].transpose(1, 2)", ShapeError, "x.swapaxes(1, 2)"),
    ("tb.transpose(x, 0, 1)", TypeError, "tb.swapaxes"),
    ("x[0] = 1", TypeError, "x.at[i].set(v)"),
    ("p += 1", TypeError, "p.assign(p + v)"),
    ("x.view(6)", AttributeError, "reshape"),
    ("x.permute(1, 0)", AttributeError, "transpose"),
    ("p.data", AttributeError, "detach"),
    ("p.data = v", AttributeError, "assign"),
    ("x.to(tb.float16)", tb.DeviceError, "astype"),
    ("tb.zeros(2, 3)", DTypeError, "tb.zeros((2, 3))"),
    ("tb.pad(x, (1, 1, 2, 2))", ShapeError, "pairs"),
    ("tb.norm(x, 2)", ShapeError, "tb.norm(x.ravel(), ord)"),
]
MISFITS = [
    *[
        (f"tb.{name}(x, v)", ShapeError, f"{name} needs shapes that broadcast * (2, 3) and (4,)")
        for name in ("add", "greater", "logical_or", "logaddexp", "hypot", "power", "clip", "isclose")
    ],
    ("x @ v", ShapeError, "matmul * (2, 3) @ (4,)"),
    *[(f"tb.{name}(x, v)", ShapeError, f"{name} * (2, 3) and (4,)") for name in ("dot", "inner")],
    ("tb.tensordot(x, x[:, :1])", ShapeError, "tensordot * (2, 3) and (2, 1)"),
    ("tb.einsum('ij,j', x, v)", ShapeError, "axis 'j', got 3 and 4"),
    ("tb.einsum('ii', x[:1])", ShapeError, "axis 'i', got 3 and 1"),
    ("tb.einsum('...,...', x, v)", ShapeError, "ellipsis, got 3 and 4"),
    ("tb.einsum('i', x)", ShapeError, "'i' for shape (2, 3)"),
    ("tb.einsum('i,i', v)", ValueError, "2 operands"),
    ("tb.einsum('i->j', v)", ValueError, "occur in an input"),
    ("tb.einsum('i->ii', v)", ValueError, "distinct"),
    ("tb.einsum('...i->i', x)", ValueError, "'...' in the output"),
    ("tb.einsum('i1', x)", ValueError, "letters"),
    ("tb.einsum(v, [0])", TypeError, "string"),
    ("x.reshape(4, -1)", ShapeError, "reshape * (2, 3)"),
    ("x.squeeze(0)", ShapeError, "squeeze * (2, 3)"),
    ("tb.stack([x, v])", ShapeError, "stack * (2, 3) and (4,)"),
    ("tb.vstack([x, v])", ShapeError, "(2, 3) and (1, 4)"),
    ("tb.concat([])", ShapeError, "concat needs at least one"),
    ("tb.split(v, 3)", ShapeError, "split * 3 for axis 0 of (4,)"),
    ("tb.full((3,), x)", ShapeError, "full * (3,), got (2, 3)"),
    ("tb.zeros(-1)", ShapeError, "zeros * (-1,)"),
    ("tb.arange(0, 1, 0)", ValueError, "step other than 0"),
    ("tb.arange(tb.inf)", ValueError, "finite"),
    ("tb.linspace(0, 1, -1)", ShapeError, "linspace * -1"),
    ("x.sum((0, -2))", ShapeError, "sum needs each axis at most once"),
    *[(f"v[:0].{name}()", ShapeError, f"^{name} needs at least one element") for name in ("max", "argmin")],
    ("tb.topk(x, 4)", ShapeError, "topk needs k from 0 to 3, got 4"),
    *[(f"tb.{name}(v)", ShapeError, f"{name} * (4,)") for name in ("tril", "triu", "trace", "diagonal")],
    ("tb.diag(x[None])", ShapeError, "tb.diagonal"),
    ("tb.tril(x, 0.5)", DTypeError, "tril needs an integer diagonal"),
    ("tb.roll(x, 0.5)", DTypeError, "roll needs an integer shift"),
    ("tb.roll(x, (1, 2, 3), (0, 1))", ShapeError, "one shift for each axis"),
    ("tb.repeat(v, [1, 2])", ShapeError, "one count or 4, got 2"),
    ("tb.repeat(v, -1)", ShapeError, "repeat * 0 or more"),
    ("tb.pad(v, -1)", ShapeError, "pad * -1"),
    ("tb.pad(v, ((1, 1), (1, 1)))", ShapeError, "pad * (4,)"),
    ("tb.pad(v, 1, 'circular')", ValueError, "'wrap'"),
    ("tb.pad(v[:0], 1, 'edge')", ShapeError, "axis 0 is empty"),
    ("tb.pad([1, 2], 1, constant_values=-tb.inf)", DTypeError, "cut floats down to int64"),
    ("tb.meshgrid(v, indexing='yx')", ValueError, "'ij'"),
    ("tb.segment_sum(x, [0, 1, 2], 3)", ShapeError, "segment_sum * ids (3,) for data (2, 3)"),
    ("tb.segment_mean(x, [0.0, 1.0])", IndexError, "segment_mean needs integer indices"),
    ("tb.segment_max(x, [0, -1])", IndexError, "index -1"),
    ("tb.segment_sum(x, [0, 0], 0)", IndexError, "size 0"),
    ("tb.compile(tb.segment_sum)(x, tb.tensor([0, 1]))", tb.TraceError, "num_segments="),
    ("x[:0][0]", IndexError, "size 0"),
    ("x[0, 0, 0]", IndexError, "too many for shape (2, 3)"),
    ("x[0.5]", IndexError, "0.5"),
    ("x[v]", IndexError, "integer indices, got float32"),
    ("x[v > 0]", IndexError, "(4,) for (2, 3)"),
    ("x[[0, 1], [0, 1, 2]]", IndexError, "(2,) and (3,)"),
    ("x.at[0].set(v)", ShapeError, "(3,), got (4,)"),
    ("tb.arange(3).at[0].add(0.5)", DTypeError, "cut floats down to int64"),
    ("list(x.at)", TypeError, "not iterable"),
    ("tb.arange(3) ** -1", ValueError, "negative power"),
    ("x & x", DTypeError, "bitwise_and is not defined on float32"),
    ("x.astype(None)", DTypeError, "None is not a supported dtype"),
    ("x.astype('complex64')", DTypeError, "complex64"),
    ("x + 'text'", DTypeError, "'text'"),
    ("tb.tensor([[1], [1, 2]])", ShapeError, "equal length"),
    ("bool(x)", ShapeError, "(2, 3)"),
]
HIDDEN_BATCHES = [
    ("tb.batched(x) + tb.batched(x.T)[0]", ShapeError, "add * 2 and 3"),
    *[(f"tb.{name}(tb.batched(v))", ShapeError, "batch_mean()") for name in ("sum", "mean", "median", "norm")],
    ("tb.batched(v).item()", ShapeError, "batch_mean()"),
    ("tb.nonzero(tb.batched(x))", ShapeError, "own length"),
    ("tb.batched(x)[tb.batched(x) > 0]", ShapeError, "tb.where"),
    ("tb.repeat(v, tb.batched([1, 2]))", ShapeError, "own length"),
]
TAKE_AN_AXIS = {
    name: lambda x, axis, name=name: getattr(tb, name)(x, axis=axis)
    for name in ("sum", "max", "argmax", "cumsum", "softmax", "sort", "median", "norm", "flip", "diff", "unstack")
} | {
    "concat": lambda x, axis: tb.concat([x], axis),
    "stack": lambda x, axis: tb.stack([x], axis),
    "swapaxes": lambda x, axis: tb.swapaxes(x, 0, axis),
    "flatten": tb.flatten,
    "take": lambda x, axis: tb.take(x, 0, axis),
    "take_along_axis": lambda x, axis: tb.take_along_axis(x, [[0]], axis),
    "topk": lambda x, axis: tb.topk(x, 1, axis),
    "roll": lambda x, axis: tb.roll(x, 1, axis),
    "repeat": lambda x, axis: tb.repeat(x, 2, axis=axis),
    "categorical": tb.random.categorical,
}


@pytest.mark.parametrize(("code", "error", "message"), COLLISIONS + MISFITS + HIDDEN_BATCHES)
def test_message(code, error, message):
    """In a message, `*` stands for any text, and `^` for the start."""
    pattern = re.escape(message).replace(r"\ \*\ ", ".*").replace(r"\^", "^")
    with pytest.raises(error, match=pattern):
        exec(code, {"tb": tb, "x": tb.ones((2, 3)), "v": tb.ones(4), "p": Parameter(np.ones(4))})


@pytest.mark.parametrize("name", TAKE_AN_AXIS)
def test_a_bad_axis_raises_even_after_a_good_one_was_cached(name):
    x, call = tb.ones((2, 3)), TAKE_AN_AXIS[name]
    call(x, 1)
    with pytest.raises(TypeError, match=f"^{name} needs an integer"):
        call(x, 1.0)
    with pytest.raises(ShapeError, match=f"^{name} needs an axis from .* got axis 5"):
        call(x, 5)
