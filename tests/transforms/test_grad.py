import numpy as np
import pytest
from support.arrays import normal
from support.programs import check_derivatives, gradient_program, run, traced

from tabane import ir
from tabane.ir.types import bfloat16, float64, int64
from tabane.transforms.grad import dependence, read_by_gradient, with_residuals


def count(program, primitive):
    return sum(node.primitive is primitive for node in program.nodes)


def rows(x, start, count, step=1):
    return ir.slice(x, axis=0, start=start, count=count, step=step)


def layers(x, w):
    return ir.tanh(ir.tanh(x @ w) @ w.mT)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: rows(x, 0, 2) * rows(x, 2, 2),
        lambda x, i: rows(x, 3, 1) * rows(x, 1, 1),
        lambda x, i: rows(x, 0, 3) * rows(x, 1, 3),
        lambda x, i: rows(x, 0, 2, 2) * rows(x, 3, 2, -2),
        lambda x, i: [rows(x, 1, 0), rows(x, 1, 2), rows(x, 2, 0)],
        lambda x, i: rows(x, 0, 1) * ir.slice(x, axis=1, start=1, count=1, step=1),
        lambda x, i: ir.gather(x, i) * ir.gather(x, 3 - i),
        lambda x, i: ir.gather(x, i) * rows(x, 0, 3) * ir.reduce_sum(x, axes=(0,)),
        lambda x, i: [x, x, x * x],
        lambda x, i: layers(x.mT, x),
    ],
)
def test_cotangents_of_many_uses_add_up(function):
    arrays = [normal(4, 2), np.array([2, 0, 2])]
    check_derivatives(traced(function, *arrays), arrays, [0])


def test_the_gradient_of_a_split_is_a_concatenation():
    gradient = gradient_program(traced(lambda x: rows(x, 0, 2) * rows(x, 2, 2), normal(4)), [0])
    assert [count(gradient, each) for each in (ir.concat, ir.unslice, ir.add)] == [1, 0, 0]


def test_the_gradients_of_gathers_share_one_table():
    program = traced(lambda x, i, j: ir.gather(x, i) * ir.gather(x, j), normal(9), np.arange(2), np.arange(2))
    assert count(gradient_program(program, [0]), ir.add) == 0


def test_unwanted_gradients_are_not_computed():
    program = traced(ir.matmul, normal(2, 3), normal(3, 4))
    assert [count(gradient_program(program, wanted), ir.matmul) for wanted in ([0], [1], [0, 1])] == [1, 1, 2]


def test_dependence_stops_at_integers_and_markers():
    def function(a, b):
        return [a * b, ir.stop_gradient(a) * b, a.astype(int64).astype(float64), a > b, ir.where(a > 0, b, 0)]

    assert dependence(traced(function, normal(2), normal(2))) == (0b11, 0b10, 0, 0, 0b10)


def test_residuals_save_products_and_recompute_the_rest():
    arrays = normal(5, 3), normal(3, 4)
    program = traced(layers, *arrays)
    saving = with_residuals(program, 0b11)
    assert [x.shape for x in saving.outputs] == [(5, 3), (5, 4)]
    assert read_by_gradient(saving, 0b11, 1) == (True,) * 4
    chain = traced(lambda x: ir.sin(ir.exp(x) * x), arrays[0])
    assert with_residuals(chain, 1) is chain


def test_a_linear_gradient_reads_nothing():
    assert not any(read_by_gradient(traced(lambda a, b: a.mT - b, normal(2, 2), normal(2, 2)), 0b11, 1))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: ir.reduce_max(x, axes=(0,)), [1, 3, 3], [0, 0.5, 0.5]),
        (lambda x: ir.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
        (ir.relu, [-1, 0, 1], [0, 0, 1]),
        (ir.absolute, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: ir.power(x, 0), [0, 2], [0, 0]),
        (lambda x: ir.power(0, x), [1, 2], [0, 0]),
        (lambda x: ir.reduce_prod(x, axes=(0,)), [2, 0, 3], [0, 6, 0]),
    ],
)
def test_gradients_at_kinks_and_zeros(function, x, expected):
    x = np.array(x, float64)
    program = traced(function, x)
    assert run(gradient_program(program, [0]), [x, np.ones(program.outputs[0].shape)])[0].tolist() == expected


def test_sixteen_bit_cotangents_are_summed_in_float32():
    x, seed = np.ones(1, bfloat16), np.ones(1024, bfloat16)
    for function in (lambda x: ir.concat(*[x] * 1024, axis=0), lambda x: ir.gather(x, ir.iota(size=1024) >> 10)):
        assert run(gradient_program(traced(function, x), [0]), [x, seed])[0] == 1024
