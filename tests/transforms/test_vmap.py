import numpy as np
from support.arrays import close, normal
from support.programs import run, traced

from tabane import ir
from tabane.transforms.vmap import vmap


def test_shared_work_is_done_once_and_a_shared_weight_is_never_copied():
    program = vmap(traced(lambda x, w: x @ ir.exp(w), normal(2, 3), normal(3, 4)), 5, (True, False))
    shapes = {node.primitive: node.shape for node in program.nodes}
    assert (shapes[ir.exp], shapes[ir.matmul]) == ((3, 4), (10, 4))
    assert ir.broadcast not in shapes


def test_an_output_that_is_the_same_for_all_gets_the_axis_too():
    program = vmap(traced(lambda x, w: [x, -w], normal(2), normal(3)), 5, (True, False))
    close(run(program, [normal(5, 2), normal(3)])[1], np.tile(-normal(3), (5, 1)))


def test_batching_twice():
    program = vmap(vmap(traced(ir.matmul, normal(2, 3), normal(3, 4)), 5, (True, False)), 6, (False, True))
    a, b = normal(5, 2, 3), normal(6, 3, 4)
    close(run(program, [a, b])[0], np.einsum("imk,jkn->jimn", a, b))


def test_one_draw_for_a_batch_is_the_draw_of_the_larger_shape():
    key, like = np.array(7), normal(3)
    program = vmap(traced(lambda key, like: ir.random_bits(key, like, shape=(3,)), key, like), 5, (False, True))
    whole = traced(lambda key: ir.random_bits(key, shape=(5, 3)), key)
    np.testing.assert_array_equal(run(program, [key, normal(5, 3)]), run(whole, [key]))
