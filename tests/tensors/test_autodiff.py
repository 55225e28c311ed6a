"""`grad`, `vjp`, `jvp` and `custom_vjp` one at a time."""

import collections
import math

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane.tensors.variables import Parameter


def test_grad_to_the_sixth_order():
    function = lambda x: tb.sin(2 * x)  # noqa: E731
    for order in range(1, 7):
        function = tb.grad(function)
        close(function(0.3), 2**order * math.sin(0.6 + order * math.pi / 2))


def test_nested_gradients_do_not_confuse_their_variables():
    assert tb.grad(lambda x: x * tb.grad(lambda y: x + y)(x))(1.0).item() == 1
    assert tb.grad(lambda x: x * tb.grad(lambda y: x * y)(x))(3.0).item() == 6


def test_only_uses_of_the_argument_count():
    p = Parameter(3.0)
    assert tb.grad(lambda x: x * p)(p).item() == 3
    assert [g.item() for g in tb.grad(lambda a, b: a * b * b, (0, 1))(p, p)] == [9, 18]
    assert p.grad is None


def test_trees_argnums_and_aux():
    Pair = collections.namedtuple("Pair", "a b")

    def function(scale, tree, *, shift):
        return scale * (tree["w"] * tree["pair"].a).sum() + shift, {"note": "kept", "w": tree["w"] * 2}

    tree = {"w": tb.tensor([1.0, 2.0]), "pair": Pair(np.array([3.0, 4.0]), 5.0), "absent": None}
    (value, aux), found = tb.value_and_grad(function, 1, has_aux=True)(2, tree, shift=1)
    assert (value.item(), aux["note"], aux["w"].tolist()) == (23, "kept", [2, 4])
    assert (found["w"].tolist(), found["pair"].a.tolist(), found["pair"].b.item()) == ([6, 8], [2, 4], 0)
    assert found["absent"] is None
    assert not any(x.requires_grad for x in (value, aux["w"], found["w"]))


def test_identity_and_constant_functions():
    assert tb.grad(lambda x: x)(2.0).item() == 1
    assert tb.grad(lambda x: tb.ones(()))(2.0).item() == 0
    assert tb.grad(tb.grad(lambda x: 3 * x))(2.0).item() == 0


def test_a_function_may_branch_on_values():
    slope = tb.grad(lambda x: x * x if x > 0 else -x)
    assert [slope(3.0).item(), slope(-3.0).item()] == [6, -1]


def test_grad_works_under_no_grad_and_is_then_untracked():
    p = Parameter(3.0)
    with tb.no_grad():
        value, found = tb.value_and_grad(lambda x: x * x * p)(2.0)
        second = tb.grad(tb.grad(lambda x: x**3))(2.0)
    assert (found.item(), found.requires_grad, value.requires_grad, second.item()) == (12, False, False, 12)


def test_a_value_from_a_released_graph_is_a_fine_constant():
    stale = Parameter(3.0) * 2
    stale.backward()
    assert tb.grad(lambda x: x * stale)(1.0).item() == 6
    assert tb.grad(lambda x: x * x)(stale).item() == 12


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tb.grad(lambda x: x)(tb.ones(2)), tb.ShapeError, r"scalar, got shape \(2,\)"),
        (lambda: tb.grad(lambda x: x)(1), tb.DTypeError, "only floats"),
        (lambda: tb.grad(lambda x: x > 0)(1.0), tb.GradientError, "returns a float"),
        (lambda: tb.grad(lambda x: x, 1)(1.0), TypeError, "argnums=1"),
        (lambda: tb.grad(lambda x: x, (0, -1))(1.0), ValueError, "twice"),
        (lambda: tb.grad(lambda x: x, has_aux=True)(1.0), TypeError, "has_aux"),
        (lambda: tb.grad(lambda x: x)(tb.batched([1.0, 2.0])), tb.ShapeError, "batch_mean"),
        (lambda: tb.vjp(lambda x: (x, x), 1.0)[1]((1.0,)), ValueError, "structure"),
        (lambda: tb.jvp(tb.sin, 1.0, 1.0), TypeError, "tuple"),
        (lambda: tb.jvp(tb.sin, (tb.ones(2),), (tb.ones(3),)), tb.ShapeError, r"\(2,\), got \(3,\)"),
    ],
)
def test_misuse_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_pullback_can_be_used_many_times():
    matrix = normal(3, 2)
    (y, same), pullback = tb.vjp(lambda x: (y := matrix @ x, y), tb.ones(2))
    for row, cotangent in zip(matrix, np.eye(3)):
        close(pullback((cotangent, cotangent))[0], 2 * row)
        close(pullback((None, cotangent))[0], row)
    close(y + same, 2 * matrix.sum(1))


def test_a_pullback_through_a_released_graph_raises():
    p = Parameter(2.0)
    y, pullback = tb.vjp(lambda x: tb.sin(x) * p, 1.0)
    y.backward()
    with pytest.raises(tb.GradientError, match="released"):
        pullback(1.0)


def test_jvp_of_trees():
    x, v = normal(3), normal(3, seed=1)
    result, tangent = tb.jvp(lambda a, b: {"y": tb.sin(a) * b, "n": a.argmax(), "a": a}, (x, 2.0), (v, 0.5))
    close(result["y"], 2 * np.sin(x))
    close(tangent["y"], 2 * np.cos(x) * v + 0.5 * np.sin(x))
    close(tangent["a"], v)
    assert (tangent["n"].item(), tangent["y"].requires_grad) == (0, False)


def test_jvp_keeps_the_tape_of_what_it_was_given():
    p = Parameter(3.0)
    _, tangent = tb.jvp(lambda x: x * x, (2.0,), (p,))
    tangent.backward()
    assert p.grad.item() == 4


@tb.custom_vjp
def clipped_gradient(x, limit):
    return x


clipped_gradient.defvjp(lambda x, limit: (x, limit), lambda limit, g: (tb.clip(g, -limit, limit), None))


@pytest.mark.parametrize("wrap", [lambda f: f, tb.compile, tb.vmap, lambda f: tb.compile(tb.vmap(f))])
def test_the_custom_rule_replaces_the_true_gradient(wrap):
    x = tb.tensor([0.1, 5.0], requires_grad=True)
    y = wrap(lambda x: clipped_gradient(x, 1.0) ** 2)(x)
    close(y, [0.01, 25])
    y.sum().backward()
    close(x.grad, [0.2, 1])


def test_a_custom_rule_gives_a_gradient_where_there_is_none():
    rounded = tb.custom_vjp(lambda x: x.astype(tb.int32).astype(x.dtype))
    rounded.defvjp(lambda x: (x.astype(tb.int32).astype(x.dtype), None), lambda _, g: (g,))
    value, found = tb.value_and_grad(lambda x: rounded(x) * 3)(2.7)
    assert (value.item(), found.item()) == (6, 3)


def test_a_custom_rule_with_several_results_and_a_captured_parameter():
    p = Parameter(2.0)
    both = tb.custom_vjp(lambda x, n: (x * p, x * n, n))
    both.defvjp(lambda x, n: ((x * p, x * n, n), n), lambda n, g: (10 * g[0] + n * g[1], None))
    x = tb.tensor(3.0, requires_grad=True)
    first, _, n = both(x, tb.tensor(4))
    first.backward()
    assert (x.grad.item(), p.grad.item(), n.item(), n.requires_grad) == (10, 3, 4, False)


@pytest.mark.parametrize("mapped", [lambda f, x: tb.vmap(f)(x).sum(), lambda f, x: f(tb.batched(x)).batch_sum()])
def test_a_custom_rule_sums_over_examples_for_a_shared_argument(mapped):
    product = tb.custom_vjp(lambda a, b: a * b)
    product.defvjp(lambda a, b: (a * b, (a, b)), lambda saved, g: (g * saved[1], 10 * g * saved[0]))
    shared = Parameter(2.0)
    mapped(lambda x: product(x, shared), tb.tensor([1.0, 2.0, 3.0])).backward()
    assert shared.grad.item() == 60


def test_a_custom_rule_sees_the_random_draw_of_its_forward_pass():
    def forward(x):
        noise = tb.random.uniform(like=x)
        return x * noise, noise

    noisy = tb.custom_vjp(lambda x: forward(x)[0])
    noisy.defvjp(forward, lambda noise, g: (g * noise,))
    y, pullback = tb.vjp(noisy, tb.ones(5))
    close(pullback(tb.ones(5))[0], y)


def test_a_wrong_custom_rule_raises():
    x = tb.tensor([1.0, 2.0], requires_grad=True)
    function = tb.custom_vjp(lambda x: x)
    with pytest.raises(TypeError, match="defvjp"):
        function(x)
    function.defvjp(lambda x: (x, None), lambda _, g: (g.sum(),))
    with pytest.raises(tb.ShapeError, match=r"\(2,\), got \(\)"):
        function(x)
    function.defvjp(lambda x: (x, None), lambda _, g: g)
    with pytest.raises(ValueError, match="structure"):
        function(x)
    function.defvjp(lambda x: x, lambda _, g: (g,))
    with pytest.raises(TypeError, match=r"\(result, residuals\)"):
        function(x)
