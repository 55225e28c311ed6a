"""Running Programs on a device without the front end, and checking their results."""

import ml_dtypes
import numpy as np

from tabane import ir
from tabane.devices import get_device
from tabane.ir import Program
from tabane.ir.types import FLOATS, Type
from tabane.runtime.buffers import Buffer
from tabane.runtime.device import Convention
from tabane.transforms.grad import pull_back
from tabane.transforms.simplify import without_markers


def type_of(array):
    return Type(array.shape, array.dtype)


def traced(function, *arrays):
    """The Program of `function`, which works on Nodes, for operands like `arrays`."""
    return Program.trace(function, map(type_of, arrays))


def outputs_of(node):
    return list(node.results or [node])


def run(program, arrays, device="reference", donate=False):
    """The Program's outputs on a device, given by name or as an object. With `donate` it may overwrite its inputs."""
    buffers = [Buffer.holding(array, x.type) for array, x in zip(arrays, program.inputs, strict=True)]
    convention = Convention(0, frozenset(range(len(buffers)) if donate else ()))
    results = []

    def commit(outputs):
        results[:] = outputs

    get_device(device).prepare(without_markers(program), convention)(buffers, (), commit)
    if not donate:
        for buffer, array in zip(buffers, arrays):
            assert buffer.view(type_of(array)).tobytes() == array.tobytes(), "an input was overwritten"
    return [buffer.view(x.type).copy() for buffer, x in zip(results, program.outputs, strict=True)]


def mismatches(found, expected, ulps=0, accumulated=False, signed_zeros=False):
    """Where `found` is more than `ulps` units in the last place from `expected`. Non-finite values must be equal.

    An `accumulated` error is measured against the largest element, since sums cancel. A 16-bit float is rounded
    from float32 once, so it is never allowed more than one unit.
    """
    assert type_of(found) == type_of(expected)
    if expected.dtype not in FLOATS:
        return found.view(f"u{found.itemsize}") != expected.view(f"u{found.itemsize}")
    info = ml_dtypes.finfo(expected.dtype)
    ulps = min(ulps, 1) if expected.itemsize == 2 else ulps
    with np.errstate(all="ignore"):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        scale = np.max(abs(expected), where=finite, initial=1) if accumulated else abs(expected)
        near = finite & (abs(found - expected) <= ulps * float(info.eps) * np.maximum(scale, float(info.tiny)))
    wrong = ~(near | (found == expected) | (np.isnan(found) & np.isnan(expected)))
    return wrong | (signed_zeros & (expected == 0) & (np.signbit(found) != np.signbit(expected)))


def assert_matches(found, expected, label="", operands=(), **tolerance):
    """Fails with the first few mismatches, each with its elements of the `operands` that have the result's shape."""
    wrong = mismatches(found, expected, **tolerance)
    if wrong.any():
        lines = [f"{label}: {wrong.sum()} of {wrong.size} elements differ"]
        for at in map(tuple, np.argwhere(wrong)[:8].tolist()):
            given = ", ".join(str(x[at]) for x in operands if x.shape == wrong.shape)
            lines.append(f"  at {at} ({given}): got {found[at]!s}, expected {expected[at]!s}")
        raise AssertionError("\n".join(lines))


def gradient_program(program, wanted):
    """From the inputs and a cotangent for each float output, to the cotangents of the inputs at `wanted`."""

    def gradient(*operands):
        inputs, given = operands[: len(program.inputs)], iter(operands[len(program.inputs) :])
        seeds = [next(given) if x.dtype in FLOATS else None for x in program.outputs]
        found = pull_back(program, sum(1 << i for i in wanted), inputs, program(*inputs), seeds)
        return [found[i] or ir.full_like(inputs[i], 0) for i in wanted]

    types = [x.type for x in program.inputs] + [x.type for x in program.outputs if x.dtype in FLOATS]
    return Program.trace(gradient, types)


def finite_differences(function, array, step=2.0**-17):
    """The gradient of a scalar function of an array, by central differences."""
    slopes = np.zeros(array.shape)
    for at in np.ndindex(array.shape):
        above, below = array.copy(), array.copy()
        above[at] += step
        below[at] -= step
        slopes[at] = (function(above) - function(below)) / (2 * step)
    return slopes


def check_derivatives(program, arrays, wanted, order=2):
    """Compares derivatives by the inputs at `wanted`, up to `order`, with finite differences."""
    rng = np.random.default_rng(order)
    # Cotangents lie on a coarse grid, so that a step from one is exact in float32 too.
    seeds = [np.asarray(rng.integers(16, 97, x.shape) / 64, x.dtype) for x in program.outputs if x.dtype in FLOATS]
    gradient = gradient_program(program, wanted)
    for i, found in zip(wanted, run(gradient, [*arrays, *seeds])):

        def weighted(moved, i=i):
            outputs = [x for x in run(program, [*arrays[:i], moved, *arrays[i + 1 :]]) if x.dtype in FLOATS]
            return sum(np.sum(x.astype(np.float64) * seed) for x, seed in zip(outputs, seeds))

        assert type_of(found) == type_of(arrays[i])
        np.testing.assert_allclose(found, finite_differences(weighted, arrays[i]), 1e-6, 1e-7, err_msg=f"input {i}")
    if order > 1:
        seed_positions = range(len(arrays), len(arrays) + len(seeds))
        check_derivatives(gradient, [*arrays, *seeds], [*wanted, *seed_positions], order - 1)
