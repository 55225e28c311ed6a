"""Work runs only when it is needed and only once, and nothing that happens in between changes a value."""

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane.tensors.flush import REGION_CALLS
from tabane.tensors.variables import Parameter

pytestmark = pytest.mark.usefixtures("device")


def launches(action):
    with tb.profile() as p:
        action()
    return p.launches


def test_recording_runs_nothing_and_knows_the_type():
    x = tb.tensor(normal(4, 3))
    with tb.profile() as p:
        y = tb.tanh(x @ x.T).sum(0)
        assert (y.shape, y.dtype, y.device) == ((4,), tb.float32, x.device)
    assert (p.calls, p.launches) == (4, 0)


def test_a_read_leaves_unrelated_work_pending():
    x = tb.tensor(normal(4, 4))
    alone = launches(tb.exp(x).numpy)
    unrelated, needed = x @ x, tb.exp(x)
    assert launches(needed.numpy) == alone
    assert launches(unrelated.numpy) > 0


def test_work_that_nobody_holds_never_runs():
    x = tb.tensor([1.0, 2.0])
    x[tb.tensor([3]) + 4]  # would raise if it ran
    tb.zeros((1 << 20, 1 << 20)) + x[0]  # would not fit
    close(x + 1, [2, 3])


def test_results_and_held_intermediates_are_remembered():
    hidden = tb.tanh(tb.tensor(normal(4, 4)))
    y = hidden.sum()
    assert launches(y.item) > 0
    assert launches(y.item) == launches(hidden.numpy) == 0
    close(hidden, np.tanh(normal(4, 4)))


def test_the_graph_grows_after_a_read():
    x = tb.tensor(normal(4, 4))
    y = tb.tanh(x @ x) @ x
    y.numpy()
    assert launches((y + 1).numpy) == launches((x + 1).numpy)
    close(y + 1, np.tanh(normal(4, 4) @ normal(4, 4)) @ normal(4, 4) + 1)


def test_an_unread_sibling_output_is_right_later():
    first, second = tb.split(tb.arange(4.0) * 2, 2)
    close(first, [0, 2])
    close(second, [4, 6])


def test_eval_computes_a_tree():
    x = tb.tensor([1.0, 2.0])
    tree = {"a": [x + 1, None], "b": (x * 2, "text")}
    tb.eval(tree)
    assert launches(tree["a"][0].numpy) == launches(tree["b"][0].numpy) == 0


def test_eager_runs_each_call_at_once():
    x = tb.tensor([1.0, 2.0])
    with tb.eager(), tb.profile() as p:
        y = x + 1
    assert p.launches > 0
    assert launches(y.numpy) == 0


def test_python_branches_on_values():
    x, halvings = tb.tensor(100.0), 0
    while x > 1:
        x, halvings = x / 2, halvings + 1
    assert halvings == 7


@pytest.mark.parametrize("atomic", [False, True])
def test_a_pending_result_ignores_a_later_assignment(atomic):
    p = Parameter([3.0, 4.0])
    y, snapshot, view = p + 100, p.detach(), np.asarray(p)
    tb.compile(lambda: p.assign(p * 10).shape, atomic=atomic)()
    close(p, [30, 40])
    close(y, [103, 104])
    close(snapshot, [3, 4])
    close(view, [3, 4])


@pytest.mark.parametrize("hold", [lambda p: p + 0, Parameter.detach, np.asarray, Parameter, lambda p: p.reshape(2)])
def test_each_kind_of_holder_alone_prevents_an_overwrite(hold):
    p = Parameter([3.0, 4.0])
    step = tb.compile(lambda: p.assign(p * 10).shape, atomic=True)
    step()
    held = hold(p)
    step()
    close(held, [30, 40])


def test_arrays_are_copied_on_the_way_in_and_out():
    array = np.zeros(1000, np.float32)
    made, used = tb.tensor(array), tb.ones(1000) * array
    array[:] = 7
    made.numpy()[:] = 7
    close(made, np.zeros(1000))
    close(used, np.zeros(1000))


def test_programs_that_differ_only_in_wiring_stay_apart():
    a, b, c = tb.tensor(2.0), tb.tensor(3.0), tb.tensor(5.0)
    assert [(a * b + c).item(), (a * c + b).item(), (a * a + c).item(), (a * b + b).item()] == [11, 13, 9, 9]


def test_equal_numbers_of_different_types_stay_apart():
    x = tb.tensor([True])
    for add in (tb.add, tb.compile(lambda x, n: x + n)):
        assert [add(x, n).dtype for n in (1, 1.0, True)] == [tb.int64, tb.float32, tb.bool]


def test_new_numbers_compile_nothing():
    x = tb.tensor(normal(5))
    (x * 0.25 + 3).numpy()
    with tb.profile() as p:
        for scale in (0.5, 0.75, -2.0):
            close(x * scale + 4, normal(5) * scale + 4)
    assert p.compilations == 0


def test_relu_and_maximum_keep_nan():
    nan, one = tb.tensor(np.nan), tb.tensor(1.0)
    for y in (tb.relu(nan), tb.maximum(nan, one), tb.maximum(one, nan), tb.minimum(one, nan), tb.maximum(0, nan)):
        assert np.isnan(y.item())


def test_modes_are_captured_when_a_call_is_recorded():
    p = Parameter([1.0])
    with tb.no_grad(), tb.default_dtype("float64"):
        y, z = p * 2, tb.arange(3) / 3
    assert not y.requires_grad
    assert z.numpy().tolist() == [0, 1 / 3, 2 / 3]


def test_values_cross_the_boundary_between_regions():
    x = y = tb.tensor(1.0)
    held = [y := y + x for _ in range(REGION_CALLS + 5)][::500]
    assert [(y + x).item(), *(each.item() for each in held)] == [REGION_CALLS + 7, 2, 502, 1002]


def test_a_profile_lists_its_kernels():
    with tb.profile() as p:
        tb.tanh(tb.tensor(normal(3))).numpy()
    assert p.seconds
    assert str(p).startswith(f"1 calls, {p.launches} launches")
    assert all(kernel in str(p) for kernel in p.seconds)
