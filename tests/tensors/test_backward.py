import numpy as np
import pytest
from support.arrays import close, normal
from support.programs import finite_differences

import tabane as tb
from tabane.tensors.variables import Parameter, Variable


def network(library, w, x):
    return (library.tanh(library.tanh(x @ w) @ w.T) ** 2).sum()


@pytest.mark.parametrize("read", ["nothing", "loss", "hidden"])
def test_matches_finite_differences_whatever_was_read(device, read):
    w, x = Parameter(tb.tensor(normal(3, 4), "float64")), normal(5, 3)
    hidden = tb.tanh(x @ w)
    if read == "hidden":
        hidden.numpy()
    loss = (tb.tanh(hidden @ w.T) ** 2).sum()
    del hidden
    if read == "loss":
        loss.item()
    loss.backward()
    close(w.grad, finite_differences(lambda w: network(np, w, x), normal(3, 4)), 1e-7)
    close(loss, network(np, normal(3, 4), x))


def test_reading_the_loss_first_repeats_no_product():
    def products(read):
        with tb.device("reference"), tb.profile() as p:
            w = Parameter(normal(3, 4))
            loss = network(tb, w, tb.tensor(normal(5, 3)))
            if read:
                loss.item()
            loss.backward()
            tb.eval(w.grad, loss)
        return p._runs["matmul"]

    assert products(read=True) == products(read=False) == 5


def test_gradients_accumulate_until_cleared():
    p = Parameter([1.0, 2.0])
    assert p.grad is None
    (p * p).sum().backward()
    first = p.grad
    (p * 3).sum().backward()
    close(p.grad, [5, 7])
    close(first, [2, 4])
    assert not p.grad.requires_grad
    p.grad = None
    p.sum().backward()
    close(p.grad, [1, 1])


def test_a_leaf_is_its_own_loss():
    x = tb.tensor(2.0, requires_grad=True)
    x.backward()
    x.backward()
    assert x.grad.item() == 2


def test_an_explicit_cotangent():
    x = tb.tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(tb.ShapeError, match="needs a scalar"):
        (x * x).backward()
    with pytest.raises(tb.ShapeError, match=r"\(2,\), got \(3,\)"):
        (x * x).backward(tb.ones(3))
    (x * x).backward([1.0, 10.0])
    close(x.grad, [2, 40])


@pytest.mark.parametrize("read", [False, True])
def test_a_released_graph_raises_and_keeps_its_values(read):
    p = Parameter([1.0, 2.0])
    hidden = tb.exp(p)
    loss = hidden.sum()
    if read:
        loss.item()
    loss.backward(retain_graph=True)
    loss.backward()
    for again in (loss, (hidden * p).sum()):
        with pytest.raises(tb.GradientError, match="retain_graph"):
            again.backward()
    close(p.grad, 2 * np.exp([1, 2]))
    close(hidden, np.exp([1, 2]))


def test_create_graph_gives_higher_derivatives():
    x = tb.tensor(2.0, requires_grad=True)
    y, found = x**4, []
    for _ in range(4):
        x.grad = None
        y.backward(create_graph=True)
        y = x.grad
        found.append(y.item())
    assert found == [32, 48, 48, 24]


def test_a_gradient_penalty_reaches_the_weights():
    w, x = Parameter(tb.tensor(normal(3, 4), "float64")), tb.tensor(normal(3), "float64", requires_grad=True)
    tb.tanh(x @ w).sum().backward(create_graph=True)
    w.grad = None
    (x.grad**2).sum().backward()
    penalty = lambda w: ((w @ (1 - np.tanh(normal(3) @ w) ** 2)) ** 2).sum()  # noqa: E731
    close(w.grad, finite_differences(penalty, normal(3, 4)), 1e-7)


def test_nothing_to_differentiate_raises():
    p = Parameter([1.0])
    with tb.no_grad():
        untracked = p.sum()
        with tb.enable_grad():
            assert p.sum().requires_grad
    for loss in (untracked, p.detach().sum(), (p > 0).sum(), tb.ones(())):
        with pytest.raises(tb.GradientError, match="nothing to differentiate"):
            loss.backward()


def test_frozen_weights_get_no_gradient_but_pass_it_on():
    a, b = Parameter([2.0]), Parameter([3.0]).requires_grad_(False)
    (a * b).sum().backward()
    assert (a.grad.item(), b.grad) == (3, None)
    b.requires_grad = True
    loss = (a * b).sum()
    a.requires_grad_(False)
    loss.backward()
    assert (a.grad.item(), b.grad.item()) == (3, 2)


def test_the_gradient_is_taken_at_the_value_that_was_used():
    p = Parameter([3.0])
    loss = (p * p).sum()
    p.assign([100.0])
    (loss + (p * p).sum()).backward()
    close(p.grad, [206])


def test_no_gradient_flows_through_an_assignment():
    source, target, buffer = Parameter([2.0]), Parameter([0.0]), Variable([0.0])
    target.assign(source * 3)
    buffer.assign(source * 5)
    (target * buffer).sum().backward()
    assert (source.grad, buffer.grad, target.grad.item()) == (None, None, 10)


def test_gradients_cross_devices(device):
    here, there = Parameter([1.0, 2.0]), Parameter(tb.tensor([3.0, 4.0], device="reference"))
    ((here * here).to("reference") * there).to(device).sum().backward()
    assert (here.grad.device, there.grad.device) == (device, "reference")
    close(here.grad, [6, 16])
    close(there.grad, [1, 4])


def test_a_nan_with_no_path_to_the_loss_adds_nothing():
    p = Parameter([1.0, 2.0])
    branches = [tb.sqrt(p * scale).sum() for scale in (1.0, np.nan, 4.0)]
    compiled = tb.compile(lambda: (p.sum(), tb.sqrt(p * np.nan).sum()))()
    tb.eval(branches, compiled)
    (branches[0] + branches[2] + compiled[0]).backward()
    close(p.grad, 1.5 / np.sqrt([1, 2]) + 1)


def test_repeated_rows_add_up(device):
    table = Parameter(normal(3, 1))
    table[[2, 0, 2, 2]].sum().backward()
    close(table.grad, [[1], [0], [3]])


def test_logsumexp_of_nothing_has_zero_gradient():
    x = tb.tensor([-np.inf, -np.inf], requires_grad=True)
    y = tb.logsumexp(x)
    y.backward()
    assert (y.item(), x.grad.tolist()) == (-np.inf, [0, 0])


def test_half_precision_sums_are_wide(device):
    assert tb.tensor(np.ones(1024), tb.bfloat16).sum().item() == 1024
    assert tb.tensor(np.ones(70_000), tb.float16).mean().item() == 1


def test_half_precision_gradients_accumulate_in_float32():
    p = Parameter(tb.ones(2, tb.bfloat16))
    for _ in range(512):
        p.sum().backward()
    assert (p.grad.dtype, p.grad.tolist()) == (tb.float32, [512, 512])


@pytest.mark.parametrize("uses", [512, 3000])
def test_a_half_precision_weight_used_many_times_sums_wide(uses):
    with tb.device("reference"):
        p = Parameter(tb.ones((), tb.bfloat16))
        total = tb.zeros(())
        for _ in range(uses):
            total = total + p
        total.backward()
    assert p.grad.item() == pytest.approx(uses, rel=2**-7)


def test_a_chain_of_100_000_additions_needs_no_recursion():
    with tb.device("reference"):
        y = x = tb.tensor(0.0, requires_grad=True)
        for _ in range(100_000):
            y = y + 1
        y.backward()
        assert (y.item(), x.grad.item()) == (100_000, 1)
        for _ in range(100_000):
            x = x + 1
        del x, y


def test_a_stack_of_10_000_tensors():
    xs = [tb.tensor(float(i), requires_grad=True) for i in range(10_000)]
    stacked = tb.stack(xs)
    stacked.sum().backward()
    close(stacked, np.arange(10_000))
    assert [xs[i].grad.item() for i in (0, 5000, -1)] == [1, 1, 1]
