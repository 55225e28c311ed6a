import numpy as np
from support.arrays import normal
from support.programs import traced

from tabane import ir
from tabane.transforms.custom import custom_gradient
from tabane.transforms.simplify import without_markers


def test_work_on_both_sides_of_a_marker_merges():
    program = traced(lambda x: ir.exp(ir.stop_gradient(x)) * ir.exp(x), normal(3))
    assert without_markers(program) is traced(lambda x: ir.exp(x) * ir.exp(x), normal(3))


def test_a_custom_gradients_residuals_are_dead_in_the_forward_pass():
    backward = traced(ir.multiply, normal(3), normal(3))
    program = traced(lambda x: custom_gradient(ir.sin(x), x, ir.cos(x), count=1, backward=backward).results, normal(3))
    assert without_markers(program) is traced(ir.sin, normal(3))


def test_a_draw_does_not_compute_what_it_is_shaped_like():
    program = traced(lambda key, x: ir.random_bits(key, ir.exp(x), shape=(3,)), np.array(1), normal(3))
    assert not any(node.primitive.marker or node.primitive is ir.exp for node in without_markers(program).nodes)
