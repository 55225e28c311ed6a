import dataclasses
import gc
import math
import types
import weakref

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane.tensors.guards import Watched
from tabane.tensors.variables import Parameter, Variable

SCALE = 3


class Counted:
    """A compiled function that counts its traces."""

    def __init__(self, function):
        traces = self.traces = []
        self.compiled = tb.compile(lambda *args, **kwargs: traces.append(None) or function(*args, **kwargs))

    def __call__(self, *args, **kwargs):
        return self.compiled(*args, **kwargs)


class Layer(Watched):
    def __init__(self, weight):
        self.weight, self.shift, self.traces = Parameter(weight), 0.0, []

    @tb.compile
    def __call__(self, x):
        self.traces.append(None)
        return x * self.weight + self.shift


def test_a_compiled_function_is_one_call():
    function, x = tb.compile(lambda x: tb.tanh(x * 2 + 1).sum()), tb.tensor(normal(3))
    function(x)
    with tb.profile() as p:
        y = function(x)
    assert (p.calls, p.launches) == (1, 0)
    close(y, np.tanh(normal(3) * 2 + 1).sum())


def test_it_traces_once_per_signature():
    function = Counted(lambda x: x + x)
    arguments = [tb.ones(2), tb.ones(3), tb.ones(2, tb.int32), tb.batched(np.ones((4, 2))), Parameter([1.0, 1.0])]
    for x in arguments * 2:
        y = function(x)
        assert (y.dtype, y.batch_size, y.requires_grad) == (x.dtype, x.batch_size, x.requires_grad)
        close(y, 2 * x.numpy())
    close(function(np.array([5.0, 6.0])), [10, 12])
    assert len(function.traces) == len(arguments)
    with tb.no_grad():
        assert not function(arguments[-1]).requires_grad


def test_one_tensor_passed_twice_does_not_tie_the_arguments():
    function, a = tb.compile(lambda x, y: x - 2 * y), tb.tensor(1.0)
    assert [function(a, a).item(), function(a, tb.tensor(5.0)).item()] == [-1, -9]


def test_an_argument_that_is_also_captured_stays_apart():
    p = Parameter(2.0)
    function = tb.compile(lambda x: x - 10 * p)
    assert [function(p).item(), function(Parameter(5.0)).item()] == [-18, -15]


def test_trees_keywords_and_static_results():
    function = tb.compile(lambda tree, *, a, b: {"y": [tree["x"][0] * a - b, None], "name": tree["name"], "x": b})
    one, two = tb.tensor(1.0), tb.tensor(2.0)
    found = function({"x": (3 * one,), "name": "first"}, a=one, b=two)
    assert (found["y"][0].item(), found["y"][1], found["name"], found["x"].item()) == (1, None, "first", 2)
    found = function({"x": (3 * one,), "name": "second"}, b=one, a=two)
    assert (found["y"][0].item(), found["name"]) == (5, "second")


@pytest.mark.parametrize(
    ("function", "numbers", "traces"),
    [
        (lambda x, n: x * n, [2.5, 3.5, -1.0], 1),
        (lambda x, n: x / (1 - 0.9**n) + n % 2, [1, 2, 3], 1),
        (lambda x, n: x[n], [0, 2, -1], 1),
        (lambda x, n: x[n : n + 2], [0, 1, 0], 2),
        (lambda x, n: x * n if n > 0 else x, [0.1, 0.2, 0.0, -1.0, 0.3], 2),
        (lambda x, n: x * n if n else x, [0.1, 0.0, 0.2], 2),
        (lambda x, n: x * max(n, 1.0), [2.0, 3.0, 0.5], 2),
        (lambda x, n: x * (n if isinstance(n, int) else -n), [1, 2, 1.0, np.float32(2), np.int8(3)], 2),
        (lambda x, n: x.sum() + tb.ones(n), [1, 2, 1], 2),
        (lambda x, n: sum(x for _ in range(n)), [1, 2, 2], 2),
        (lambda x, n: x * [10, 20][n], [0, 1, 0], 2),
        (lambda x, n: x * math.sqrt(n), [4.0, 9.0, 4.0], 2),
        (lambda x, n: x * np.sqrt(n), [4.0, 9.0, 4.0], 2),
        (lambda x, n: x * (np.float64(2) * n), [4.0, 9.0], None),
        (lambda x, n: x * 2**n, [1, -1, 2], None),
        (lambda x, n: x**n, [2, 3, 5, 7], None),
        (lambda x, n: x * divmod(7, n)[0] * round(n), [2.0, 3.0], None),
        (lambda x, n: x * math.copysign(1, n), [0.0, -0.0], 2),
        (lambda x, n: x * math.isnan(n), [math.nan, float("nan"), 1.0], 2),
        (lambda x, n: x * (1 / n if n else 0), [2.0, 0.0, 4.0], 2),
        (lambda x, n: x * tb.tensor([n, 1.0]).sum(), [2.0, 3.0], None),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_numbers_are_operands_until_their_value_is_needed(function, numbers, traces, nested):
    compiled, x = Counted(tb.compile(function) if nested else function), tb.tensor([1.0, 2.0, 3.0, 4.0])
    for n in numbers:
        close(compiled(x, n), function(x, n.item() if isinstance(n, np.generic) else n))
    assert traces is None or len(compiled.traces) == traces


def test_numbers_among_the_results_follow_the_arguments():
    function = tb.compile(lambda x, n: (x + 1, n + 1))
    assert [function(tb.ones(()), n)[1] for n in (1, 2)] == [2, 3]


def test_an_inner_function_may_capture_an_outer_number():
    outer = tb.compile(lambda x, n: tb.compile(lambda y, m: y * n + m * n)(x, n + 1))
    assert [outer(tb.ones(()), n).item() for n in (2.0, 3.0)] == [8, 15]


def test_a_rebound_closure_variable_is_seen():
    scale = 3
    function = tb.compile(lambda x: x * scale)
    outer = tb.compile(lambda x: function(x))
    for scale, expected in [(3, 6), (5, 10), (tb.tensor(7), 14), (tb.tensor(8), 16)]:  # noqa: B007
        assert function(tb.tensor(2)).item() == outer(tb.tensor(2)).item() == expected


def test_a_rebound_global_is_seen(monkeypatch):
    function = tb.compile(lambda x: x * SCALE)
    assert function(tb.tensor(2)).item() == 6
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert function(tb.tensor(2)).item() == 10


@dataclasses.dataclass(slots=True)
class SlottedSettings:
    scale: int


@pytest.mark.parametrize(
    "settings", [types.SimpleNamespace(scale=3), SlottedSettings(3), type("Plain", (), {"scale": 3})()]
)
def test_a_rebound_attribute_of_a_plain_object_is_seen(settings):
    captured, passed = tb.compile(lambda x: x * settings.scale), tb.compile(lambda x, given: x * given.scale)
    for scale in (3, 5):
        if settings.scale != scale:
            settings.scale = scale
        assert captured(tb.tensor(2)).item() == passed(tb.tensor(2), settings).item() == 2 * scale


def test_parameters_stay_live_without_tracing_again():
    layer, x = Layer([2.0]), tb.tensor([10.0])
    before = layer(x)
    layer.weight.assign([3.0])
    layer(x).sum().backward()
    assert (before.item(), layer(x).item(), layer.weight.grad.item(), len(layer.traces)) == (20, 30, 10, 1)


def test_changes_to_a_module_are_seen():
    layer, x = Layer([2.0]), tb.tensor([10.0])
    assert [layer(x).item(), Layer([7.0])(x).item()] == [20, 70]
    layer.shift = 1.0
    assert layer(x).item() == 21
    layer.weight = Parameter([4.0])
    assert layer(x).item() == 41
    layer.weight.requires_grad_(False)
    assert not layer(x).requires_grad
    layer.weight.convert_("float64")
    assert layer(x).dtype == tb.float64


def test_a_trace_does_not_keep_its_module_alive():
    layer = Layer([2.0])
    layer(tb.ones(1))
    references = [weakref.ref(layer), weakref.ref(layer.weight)]
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_gradients_reach_captured_tensors():
    leaf = tb.tensor(2.0, requires_grad=True)
    derived = leaf * 3
    tb.compile(lambda x: x * leaf + derived)(5.0).backward()
    assert leaf.grad.item() == 8


def test_detach_and_no_grad_hold_inside():
    p = Parameter(3.0)

    @tb.compile
    def function(x):
        with tb.no_grad():
            constant = x * p
        return x * x.detach() + constant + p.detach(), p.detach()

    for value in (3.0, 4.0):
        p.assign(value)
        p.grad = None
        y, detached = function(p)
        y.backward()
        assert (y.item(), p.grad.item(), detached.requires_grad) == (2 * value**2 + value, value, False)


def test_random_draws_stay_live_and_match_uncompiled_ones():
    def dropout(x):
        tb.random.normal(())
        return x * tb.random.bernoulli(like=x)

    def masks(function):
        tb.seed(1)
        return np.stack([function(tb.ones(64)).numpy() for _ in range(5)])

    compiled = tb.compile(dropout)
    assert len(np.unique(masks(compiled), axis=0)) == 5
    for function in (dropout, compiled, tb.compile(lambda x: compiled(x))):
        close(masks(function), masks(compiled))


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_assignments_happen_on_every_call(device, atomic, nested):
    a, b = Variable([1.0]), Variable([2.0])

    def step(x):
        before = a.detach()
        a.assign(b)
        b.assign(before + b)
        b.assign(b + x)
        return before

    compiled = tb.compile(tb.compile(step) if nested else step, atomic=atomic)
    assert [x.item() for x in [compiled(10.0) for _ in range(3)]] == [1, 2, 13]
    assert (a.item(), b.item()) == (25, 48)


def test_a_parameter_assigned_inside_still_gets_its_gradient():
    p = Parameter(2.0)

    def function():
        before = p * p
        p.assign(p + 1)
        return before + 10 * p

    for each, expected in [(function, 14), (tb.compile(function), 16), (tb.compile(tb.compile(function)), 18)]:
        p.grad = None
        each().backward()
        assert p.grad.item() == expected


@pytest.mark.parametrize("misuse", [lambda p: p.assign(p - 1), lambda p: p.grad])
def test_a_parameter_among_the_arguments_is_only_a_value(misuse):
    with pytest.raises(tb.TraceError, match="Module or a closure"):
        tb.compile(misuse)(Parameter(1.0))


def test_a_captured_snapshot_of_a_parameter_never_changes():
    p = Parameter(1.0)
    snapshot = p.astype(p.dtype)
    function = tb.compile(lambda: snapshot * 2)
    function()
    p.assign(5.0)
    assert function().item() == 2


def test_an_atomic_update_overwrites_in_place():
    p = Parameter(np.ones(1000))
    step = tb.compile(lambda: p.assign(p.assign(p * 2) + 1).shape, atomic=True)
    step()
    address = np.asarray(p).ctypes.data
    step()
    assert p.device == "reference" or np.asarray(p).ctypes.data == address
    close(p, np.full(1000, 7))


def test_an_atomic_update_runs_at_once_and_keeps_the_gradient_flowing(device):
    p = Parameter([1.0, 2.0])
    step = tb.compile(lambda g: p.assign(p - 0.25 * g).shape, atomic=True)
    for _ in range(3):
        p.grad = None
        loss = (p * p).sum()
        loss.backward()
        step(p.grad)
    with tb.profile() as profile:
        assert (p.tolist(), loss.item()) == ([0.125, 0.25], 5 / 16)
    assert profile.launches == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x, p: x.item(),
        lambda x, p: p.numpy(),
        lambda x, p: x if x > 0 else -x,
        lambda x, p: tb.eval(x),
        lambda x, p: p.grad,
        lambda x, p: (x * p).backward(),
        lambda x, p: Parameter(x),
        lambda x, p: p.requires_grad_(False),
    ],
)
def test_what_a_trace_cannot_hold_raises_and_changes_nothing(misuse):
    p = Parameter(1.0)
    with pytest.raises(tb.TraceError):
        tb.compile(lambda x: (p.assign(5.0), misuse(x, p)))(tb.ones(()))
    (p * p).backward()
    assert (p.item(), p.grad.item()) == (1, 2)


def test_a_tensor_that_escapes_a_trace_cannot_be_read():
    escaped = []
    tb.compile(lambda x: escaped.append(x + 1))(tb.ones(2))
    assert "traced" in repr(escaped[0])
    with pytest.raises(tb.TraceError, match="Return it"):
        (escaped[0] * 2).numpy()


def test_a_tensor_that_escapes_a_trace_holds_up_no_other_work():
    escaped = []
    tb.compile(lambda x: escaped.append(x + 1))(tb.ones(2))
    buffer, p = Variable(tb.zeros(2)), Parameter(1.0)
    buffer.assign(escaped[0] * 2)
    step = tb.compile(lambda: p.assign(p + 1).shape, atomic=True)
    with pytest.raises(tb.TraceError):
        step()
    step()
    assert p.item() == 2


def test_a_bad_host_index_raises_on_every_call():
    lookup, x = tb.compile(lambda x, i: x[i]), tb.ones(3)
    for good, bad in [(0, 3), (np.array([0]), np.array([-4]))]:
        lookup(x, good)
        with pytest.raises(IndexError, match="size 3"):
            lookup(x, bad)


def test_grad_inside_may_use_an_argument_that_requires_a_gradient():
    slope = tb.compile(lambda x, scale: tb.grad(lambda x: (x * x * scale).sum())(x))
    scale = tb.tensor([3.0, 4.0], requires_grad=True)
    found = slope(tb.tensor([1.0, 2.0]), scale)
    found.sum().backward()
    assert (found.tolist(), scale.grad.tolist()) == ([6, 16], [2, 4])
