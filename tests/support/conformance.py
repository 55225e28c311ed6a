"""Checks that a device computes a primitive as `reference` does. The device is a name or an object."""

import numpy as np

from support.programs import assert_matches, outputs_of, run, type_of
from support.samples import SAMPLES, Draw, in_order
from tabane import ir
from tabane.ir import Program
from tabane.ir.types import FLOATS, float32

# A view takes an array to what is stored in its place, and to the function that makes the operand from that.


def stored(x):
    return x, lambda node: node


def transposed(x):
    return x.T, lambda node: ir.transpose(node, axes=tuple(reversed(range(x.ndim))))


def last_two_swapped(x):
    return (x.mT, lambda node: node.mT) if x.ndim > 1 else stored(x)


def _windowed(x, start, step):
    def view(node):
        for axis, count in enumerate(x.shape):
            node = ir.slice(node, axis=axis, start=start(count), count=count, step=step)
        return node

    # The gaps hold NaN, so that reading one shows.
    padded = np.full([abs(step) * count + 3 for count in x.shape], np.nan if x.dtype in FLOATS else 0, x.dtype)
    padded[np.ix_(*(start(count) + step * np.arange(count) for count in x.shape))] = x
    return padded, view


def sliced(x):
    return _windowed(x, lambda count: 1, 1)


def strided(x):
    return _windowed(x, lambda count: 1, 2)


def flipped(x):
    return _windowed(x, lambda count: count, -1)


def repeated_rows(x):
    return (x[:1], lambda node: ir.broadcast(node, shape=x.shape)) if x.ndim else stored(x)


def repeated_columns(x):
    return (x[..., :1], lambda node: ir.broadcast(node, shape=x.shape)) if x.ndim else stored(x)


VIEWS = (transposed, sliced, strided, flipped, repeated_rows, repeated_columns)


def compare(name, applications, device, donate=False):
    """Runs one Program that applies a primitive to each `(case, views)`, on `device` and on `reference`."""
    inputs, arrays, outputs, sources = [], [], [], []
    for case, views in applications:
        operands = []
        for x, view in zip(case.operands, views):
            array, viewed = view(x)
            arrays.append(array)
            inputs.append(ir.placeholder(type_of(array)))
            operands.append(viewed(inputs[-1]))
        results = outputs_of(ir.PRIMITIVES[name](*operands, **case.params))
        outputs += results
        label = f"{name}{case} on {', '.join(view.__name__ for view in views)}"
        sources += [(label, case.operands if set(views) == {stored} else ())] * len(results)
    program = Program.between(inputs, outputs)
    for found, expected, source in zip(run(program, arrays, device, donate), run(program, arrays), sources):
        assert_matches(found, expected, *source, **SAMPLES[name].tolerance)


def _plain(case):
    return case, [stored] * len(case.operands)


def check_dtypes(name, device):
    samples = SAMPLES[name]
    for cases in zip(*(samples.typed(Draw(dtype)) for dtype in in_order(samples.dtypes)), strict=True):
        compare(name, map(_plain, cases), device)


def check_shapes(name, device):
    samples = SAMPLES[name]
    for case in samples.shaped(Draw(samples.preferred(float32))):
        compare(name, [_plain(case)], device)


def check_views(name, device):
    """The inputs are donated here, since overwriting one is most dangerous when it is read out of order."""
    samples, primitive = SAMPLES[name], ir.PRIMITIVES[name]
    for case in (samples.viewed or samples.typed)(Draw(samples.preferred(float32))):
        count = len(case.operands)
        if isinstance(primitive, ir.Elementwise) and name not in ("add", "cast", "select"):
            # How an operand is loaded does not depend on the operator, so each gets one mixture of views.
            first = sum(name.encode())
            choices = [[VIEWS[(first + i) % len(VIEWS)] for i in range(count)]]
        else:
            choices = [[view] * count for view in VIEWS]
        if name == "matmul":
            choices += [[last_two_swapped, stored], [stored, last_two_swapped], [last_two_swapped] * 2]
        for views in choices:
            compare(name, [(case, views)], device, donate=True)
