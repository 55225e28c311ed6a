import inspect

import numpy as np
import pytest

import tabane as tb
from tabane import nn, optim
from tabane.nn import functional as F


@pytest.fixture(autouse=True)
def on_reference():
    with tb.device("reference"):
        yield


def line_of(function, offset=0):
    return f"{__file__}:{inspect.unwrap(function).__code__.co_firstlineno + offset}"


def message(function, *args):
    with pytest.raises(tb.AnomalyError) as caught, tb.detect_anomaly():
        function(*args)
    return str(caught.value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(2, 2)

    def forward(self, x):
        return self.up(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_the_first_bad_call_raises_even_if_nothing_reads_it(device):
    def run():
        y = tb.tensor([1.0, 2.0, 3.0]) - 2
        tb.sqrt(y) * 2

    assert message(run).splitlines() == [
        "sqrt gave nan at index (0,), the first of 1 in float32[3].",
        f"  called at {line_of(run, 2)}",
        "  operands: float32[3] from -1 to 1",
    ]
    assert np.isnan(tb.sqrt(tb.tensor(-1.0)).item())


@pytest.mark.parametrize("wrapped", [lambda f: f, tb.compile, lambda f: lambda x: tb.map(f, [x])])
def test_the_module_path(wrapped):
    model = Model()
    model.blocks[2].up.bias.assign([0, np.nan])
    text = message(wrapped(model), np.ones(2))
    assert f"{line_of(Block.forward, 1)}, in module blocks.2.up (Linear)" in text
    assert text.startswith("linear") and "already holds nan" in text


def test_the_path_goes_through_map_and_follows_the_name_that_was_called():
    class Outer(nn.Module):
        def encode(self, xs):
            return tb.map(self.second, xs)

    model = Outer()
    model.first, model.second = Block(), nn.Sequential(nn.Linear(2, 2))
    model.first.up = model.second[0]
    text = message(model.encode, [np.array([np.nan, 0])])
    assert f"{line_of(Outer.encode, 1)}, in module second.0 (Linear)" in text


def test_compiled_functions_are_stepped_into():
    @tb.compile
    def cell(x):
        y = x - x
        return tb.tanh(tb.log(y))

    cell(tb.ones(()))
    assert message(cell, tb.ones(())).startswith(f"log gave -inf.\n  called at {line_of(cell, 3)}")


def test_deliberate_infinities_flow_on(device):
    x, mask = nn.Parameter([[1.0, 2.0], [3.0, 4.0]]), np.array([[0, -np.inf], [-np.inf, -np.inf]])
    with tb.detect_anomaly():
        scores = tb.where(x > 1, x, -tb.inf) + tb.full((2, 2), -tb.inf)
        scores = tb.maximum(scores, (x + mask) * 0.5).T.T
        tb.logsumexp(scores, axis=1)
        (tb.softmax(scores, axis=1).sum() + F.cross_entropy(scores[0], 0)).backward()
    np.testing.assert_array_equal(x.grad, np.zeros((2, 2)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_overflow_beside_a_mask_is_found(dtype):
    x = tb.tensor([-np.inf, 1.0, tb.tensors.dtypes.float_info(tb.tensor(0, dtype).dtype).max], dtype)
    assert "gave inf at index (2,), the first of 1" in message(lambda: x * 4)
    assert "gave nan at index (0,)" in message(lambda: x * 0)


def test_only_an_infinity_that_reaches_the_result_counts():
    guarded = tb.vmap(lambda x: tb.where(x > 0, tb.log(x), -tb.inf))
    with tb.detect_anomaly():
        assert guarded(tb.tensor([0.0, 1.0])).tolist() == [-np.inf, 0]
    assert "gave inf at index (1,)" in message(
        tb.vmap(lambda x: tb.where(x > 0, tb.exp(x), -tb.inf)), np.array([0, 99.0])
    )


class Root(nn.Module):
    def forward(self, x):
        return tb.sqrt(x)


def test_backward_names_the_forward_call_and_loses_nothing(device):
    p, model = nn.Parameter([4.0, 0.0]), nn.Sequential(nn.ReLU(), Root())
    with tb.detect_anomaly():
        loss = (model(p + 0) * 2).sum()
    text = message(loss.backward)
    assert text.startswith("the gradient of sqrt gave inf at index (1,)")
    assert f"{line_of(Root.forward, 1)}, in module 1 (Root)" in text
    assert p.grad is None
    loss.backward()
    assert p.grad[0].item() == 0.5


def test_functional_gradients_and_earlier_work_are_checked():
    assert line_of(Root.forward, 1) in message(tb.grad(Root()), tb.zeros(()))
    assert "the gradient of sqrt" in (text := message(tb.sqrt(nn.Parameter(0.0) * 1).backward))
    assert "outside tb.detect_anomaly()" in text


def test_a_bad_step_changes_no_parameter():
    p = nn.Parameter([1.0, 2.0])
    p.grad = [1.0, np.nan]
    assert "nan" in message(optim.SGD([p], lr=0.1).step)
    assert p.tolist() == [1, 2]


def test_healthy_training_is_unchanged():
    def train():
        tb.seed(0)
        model = tb.models.GPT2(tb.models.GPT2Config(vocabulary=7, context=4, layers=1, heads=2, width=8))
        optimizer, ids = optim.AdamW(model.parameters()), np.array([[1, 2, 3, 4]])
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(ids), ids + 1, axis=-1).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])

    np.testing.assert_allclose(tb.detect_anomaly()(train)(), train(), atol=1e-5)


def test_higher_derivatives_are_unchanged():
    with tb.detect_anomaly():
        assert tb.grad(tb.grad(lambda x: x * x * x))(tb.tensor(2.0)).item() == 12
