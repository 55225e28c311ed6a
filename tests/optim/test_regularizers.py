import copy

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn, optim


def test_the_penalties_and_their_gradients(device):
    a, b = nn.Parameter([3.0, -4.0, 0.0]), nn.Parameter(tb.ones((32, 33), tb.bfloat16))
    l1, l2 = optim.l1_penalty(iter([a, b])), optim.l2_penalty([a, b])
    (l1 + 10 * l2).backward()
    assert (l1.item(), l2.item(), optim.l2_penalty(a).item(), l1.dtype) == (1063, 1081, 25, tb.float32)
    assert a.grad.tolist() == [61, -81, 0]
    close(b.grad, np.full((32, 33), 21))


@pytest.mark.parametrize(
    ("loss", "level", "flooded", "slope"), [(0.75, 0.5, 0.75, 1), (0.125, 0.5, 0.875, -1), (-2.0, 0, -2, 1)]
)
def test_flooding_reflects_the_loss_below_its_level(loss, level, flooded, slope):
    value, gradient = tb.value_and_grad(lambda x: optim.flood(x, level))(tb.tensor(loss))
    assert (value.item(), gradient.item()) == (flooded, slope)


def backward_of(loss_function):
    def closure():
        loss = loss_function()
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("maximize", [False, True])
def test_sam_steps_with_the_gradient_from_uphill(device, maximize):
    weights = normal(5)
    a, b, unused = nn.Parameter(weights[:3]), nn.Parameter(weights[3:]), nn.Parameter(1.0)
    groups = [{"params": [a, unused]}, {"params": [b], "lr": 0.2}]
    sam = optim.SAM(optim.SGD(groups, lr=0.1, momentum=0.5, maximize=maximize), None, rho=0.3)
    schedule, velocity = optim.lr_scheduler.ExponentialLR(sam, 0.5), 0
    sign = -1 if maximize else 1
    for step in range(3):
        with tb.no_grad():
            loss = sam.step(backward_of(lambda: sign * ((a**4).sum() + (b**4).sum()) / 4))
        schedule.step()
        close(loss, sign * (weights**4).sum() / 4)
        velocity = 0.5 * velocity + (weights + 0.3 * weights**3 / np.linalg.norm(weights**3)) ** 3
        weights = weights - np.array([0.1, 0.1, 0.1, 0.2, 0.2]) * 0.5**step * velocity
    close(tb.concat([a, b]), weights)
    assert unused.item() == 1


def network(dtype=tb.float32):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.BatchNorm1d(4), nn.Linear(4, 1)).astype(dtype)
    x = tb.tensor(normal(8, 3), dtype)
    return model, lambda model: backward_of(lambda: ((model(x) - 1) ** 2).mean())


@pytest.mark.parametrize("dtype", [tb.float32, tb.bfloat16])
def test_sam_restores_the_weights_exactly_and_keeps_the_first_passes_statistics(dtype):
    model, closure_for = network(dtype)
    twin, position = copy.deepcopy(model), tb.random.get_state()
    optim.SAM(optim.Adam(model.parameters(), lr=0), model, rho=1000).step(closure_for(model))
    after = tb.random.get_state()
    tb.random.set_state(position)
    closure_for(twin)()
    for name, x in twin.state_dict().items():
        close(model.state_dict()[name], x, 1e-6 if "running" in name else 0)
    assert (model[2].num_batches_tracked.item(), tb.random.get_state()) == (1, after)


def test_sam_drops_the_same_units_in_both_passes():
    draws, p = [], nn.Parameter(1.0)

    def loss():
        draws.append(tb.random.uniform(()))
        return p * draws[-1]

    sam = optim.SAM(optim.SGD([p]), None)
    for _ in range(2):
        sam.step(backward_of(loss))
    assert draws[0].item() == draws[1].item() != draws[2].item() == draws[3].item()


def test_sam_restores_the_weights_if_the_second_pass_raises():
    model, closure_for = network()
    before, passes = [p.tolist() for p in model.parameters()], [KeyboardInterrupt, None]

    def closure():
        closure_for(model)()
        if error := passes.pop():
            raise error

    with pytest.raises(KeyboardInterrupt):
        optim.SAM(optim.SGD(model.parameters()), model).step(closure)
    assert [p.tolist() for p in model.parameters()] == before


def test_sam_settles_and_updates_in_place():
    model, closure_for = network()
    sam = optim.SAM(optim.SGD(model.parameters(), momentum=0.9), model)
    for _ in range(4):
        with tb.profile() as profile:
            sam.step(closure_for(model)).item()
    assert (profile.compilations, profile.forced_copies) == (0, {})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: optim.l1_penalty(iter([])), ValueError, "no parameters"),
        (lambda p: optim.l2_penalty([("weight", p)]), TypeError, "got a tuple"),
        (lambda p: optim.flood(p, 0.1), tb.ShapeError, r"loss.mean\(\)"),
        (lambda p: optim.flood(tb.batched(p), 0.1), tb.ShapeError, "batch_mean"),
        (lambda p: optim.flood(p.sum(), -1), ValueError, "level"),
        (lambda p: optim.SAM(optim.SGD([p]), 0.05), TypeError, "a Module"),
        (lambda p: optim.SAM(optim.SGD([p]), None, -1), ValueError, "rho"),
        (lambda p: optim.SAM(optim.SGD([p]), None).step(p.sum), RuntimeError, r"backward\(\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Parameter([1.0, 2.0]))
