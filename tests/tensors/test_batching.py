"""The hidden batch axis, and `tb.vmap`."""

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane.tensors.variables import Parameter


def test_a_batch_has_one_examples_shape():
    x = tb.batched(normal(5, 2, 3))
    assert (x.shape, x.batch_size, len(x), x.unbatched().batch_size) == ((2, 3), 5, 2, None)
    close(x.T.sum(0)[1].numpy(), normal(5, 2, 3)[:, 1].sum(1))
    close(x.batch_mean(), normal(5, 2, 3).mean(0))


def test_three_examples_add_their_own_numbers():
    close(tb.zeros(()) + tb.batched([0.25, 0.5, 0.75]), [0.25, 0.5, 0.75])


def test_a_plain_operand_is_shared_even_when_its_length_is_the_batch_size():
    close(tb.batched([1.0, 2.0]) * tb.tensor([10.0, 100.0]), [[10, 100], [20, 200]])


def test_a_list_of_examples_keeps_its_gradients():
    examples = [tb.tensor([1.0, 2.0], requires_grad=True), tb.tensor([3.0, 4.0], requires_grad=True)]
    (tb.batched(examples) ** 2).sum().batch_mean().backward()
    assert [x.grad.tolist() for x in examples] == [[1, 2], [3, 4]]


def test_a_shared_weight_collects_every_examples_gradient(device):
    table, weight, ids = Parameter(normal(3, 4)), Parameter(normal(4)), [2, 0, 2, 2]
    (table[tb.batched(ids)] @ weight).batch_sum().backward()
    close(weight.grad, normal(3, 4)[ids].sum(0))
    close(table.grad, np.outer([1, 0, 3], normal(4)))


def test_batches_of_one_and_none():
    assert (tb.batched(np.ones((1, 3))) * 2).sum().numpy().tolist() == [6]
    close((tb.batched(np.ones((0, 3))) @ tb.ones((3, 2))).batch_sum(), [0, 0])


@pytest.mark.parametrize("other", [1, 3])
def test_different_batch_sizes_raise(other):
    with pytest.raises(tb.ShapeError, match=f"got 2 and {other}.*batch_mean"):
        tb.batched(np.ones(2)) + tb.batched(np.ones(other))


@pytest.mark.parametrize(
    "misuse",
    [tb.Tensor.item, tb.Tensor.backward, tb.Tensor.mean, tb.Tensor.sum, bool, lambda x: Parameter(0.0).assign(x)],
)
def test_treating_a_batch_as_one_value_raises(misuse):
    with pytest.raises(tb.ShapeError, match="batch_mean"):
        misuse(tb.batched([1.0, 2.0]) * Parameter(1.0))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: tb.batched(1.0),
        lambda: tb.batched(tb.batched(np.ones((2, 2)))),
        lambda: tb.ones(2).batch_mean(),
        lambda: Parameter(tb.batched([1.0])),
    ],
)
def test_misplaced_batches_raise(misuse):
    with pytest.raises(tb.ShapeError, match="batch"):
        misuse()


def dropout(x):
    return x * tb.random.bernoulli(like=x)


@pytest.mark.parametrize(
    "mapped",
    [
        lambda x: dropout(tb.batched(x)),
        lambda x: tb.compile(dropout)(tb.batched(x)),
        tb.vmap(dropout),
        tb.vmap(tb.compile(dropout)),
        tb.compile(tb.vmap(dropout)),
        lambda x: tb.vmap(dropout)(tb.batched(x.reshape(2, 2, -1))),
        lambda x: tb.vmap(tb.vmap(dropout))(x.reshape(2, 2, -1)),
        tb.vmap(tb.grad(lambda x: dropout(x).sum())),
    ],
)
def test_identical_examples_get_their_own_masks(mapped):
    assert len(np.unique(mapped(tb.ones((4, 64))).numpy().reshape(4, 64), axis=0)) == 4


def test_vmap_axes():
    a, b = normal(2, 5), normal(2, 3)
    found = tb.vmap(
        lambda pair, scale: {"y": pair[0] @ pair[1] * scale, "b": pair[1]}, ((1, None), None), {"y": -1, "b": 0}
    )((a, tb.tensor(b)), 2)
    close(found["y"], 2 * b.T @ a)
    close(found["b"], np.broadcast_to(b, (5, 2, 3)))


def test_vmap_gives_per_example_gradients(device):
    w, xs = normal(3), normal(5, 3)
    found = tb.vmap(tb.grad(lambda w, x: tb.tanh(w @ x)), (None, 0))(w, xs)
    close(found, (1 - np.tanh(xs @ w) ** 2)[:, None] * xs)


def test_nested_vmaps_capture_each_others_arguments():
    close(tb.vmap(lambda a: tb.vmap(lambda b: a * b)(normal(4)))(normal(3)), np.outer(normal(3), normal(4)))


def test_vmap_of_a_plain_axis_may_capture_a_hidden_batch():
    hidden = tb.batched(normal(4))
    found = tb.vmap(lambda x: x * hidden)(normal(3))
    assert (found.shape, found.batch_size) == ((3,), 4)
    close(found, np.outer(normal(4), normal(3)))


def test_vmap_checks_host_indices_at_once():
    table = tb.ones((3, 2))
    with pytest.raises(IndexError, match="index 3"):
        tb.vmap(lambda i: table[i])(np.array([0, 3]))


def test_a_value_that_does_not_depend_on_the_example_can_be_read_inside_vmap():
    scale = tb.tensor(2.0)
    close(tb.vmap(lambda x: x * (scale + 1).item())(tb.ones(2)), [3, 3])


def test_reading_inside_vmap_keeps_a_captured_parameters_gradient():
    p = Parameter(2.0)

    def function(x):
        doubled = p * 2
        doubled.item()
        return x * doubled

    tb.vmap(function)(tb.ones(3)).sum().backward()
    assert p.grad.item() == 6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tb.vmap(tb.add)(tb.ones(2), tb.ones(3)), tb.ShapeError, r"\[2, 3\]"),
        (lambda: tb.vmap(tb.add)(tb.ones(2), 1.0), TypeError, "None in in_axes"),
        (lambda: tb.vmap(tb.sin, 1)(tb.ones(2)), tb.ShapeError, "axis 1"),
        (lambda: tb.vmap(tb.sin, None)(tb.ones(2)), tb.ShapeError, "no mapped argument"),
        (lambda: tb.vmap(tb.sin, (0, 0))(tb.ones(2)), ValueError, "in_axes"),
        (lambda: tb.vmap(lambda x: x if x > 0 else -x)(tb.ones(2)), tb.TraceError, "tb.where"),
        (lambda: tb.vmap(Parameter(0.0).assign)(tb.ones(2)), tb.TraceError, "assign"),
        (lambda: tb.vmap(tb.Tensor.backward)(Parameter([1.0])), tb.TraceError, "tb.grad"),
    ],
)
def test_vmap_misuse_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
    close(tb.ones(1) + 1, [2])
