"""Memory is bounded by what live Tensors reach, with no help from the cyclic garbage collector."""

import gc

import numpy as np
import pytest
from support.arrays import live_bytes, live_calls

import tabane as tb
from tabane import ir
from tabane.runtime.buffers import Arena, pool
from tabane.tensors import flush
from tabane.tensors.variables import Parameter, Variable

MIB = 1 << 20
MEGABYTE = np.ones((512, 512), np.float32)


@pytest.fixture(autouse=True)
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def growth(step, count, measure, every):
    """The most that `measure` rises over `count` steps."""
    start, peak = measure(), 0
    for i in range(1, count + 1):
        step()
        if i % every == 0:
            peak = max(peak, measure() - start)
    return peak


def test_dropped_work_is_freed_at_once():
    calls, nbytes = live_calls(), live_bytes()
    p = Parameter(MEGABYTE)
    loss = tb.tanh(p @ p).sum()
    loss.item()
    pending = loss * 2
    assert live_bytes() > nbytes + MIB
    del p, loss, pending
    assert (live_calls(), live_bytes()) == (calls, nbytes)


def test_an_untracked_result_keeps_no_history():
    p = Parameter(MEGABYTE)
    calls, nbytes = live_calls(), live_bytes()
    with tb.no_grad():
        y = tb.tanh(p @ p).sum()
    y.item()
    assert (live_calls(), live_bytes()) == (calls, nbytes + 4)


@pytest.mark.parametrize("read_first", [False, True])
def test_losses_kept_after_backward_keep_no_activations(read_first):
    p, losses = Parameter(MEGABYTE / 512), []

    def step():
        p.grad = None
        losses.append(tb.tanh(tb.tensor(MEGABYTE) @ p).mean())
        if read_first:
            losses[-1].item()
        losses[-1].backward()
        tb.eval(p.grad)

    assert growth(step, 10, live_bytes, 5) < 2 * MIB


@pytest.mark.parametrize("atomic", [False, True])
def test_a_training_loop_with_an_unread_metric_is_flat(atomic):
    with tb.device("reference"):
        p, total, average = Parameter([1.0, 2.0]), [tb.zeros(())], Variable(0.0)
        update = tb.compile(lambda g: p.assign(p - 0.01 * g).shape, atomic=atomic)

        def step():
            p.grad = None
            loss = (p * p).sum()
            loss.backward()
            update(p.grad)
            average.assign(0.9 * average + 0.1 * loss)
            total[0] = total[0] + loss.detach()

        assert growth(step, 10_000, live_calls, 1000) < 2500
        assert len(flush.backlog) < 2500
        assert total[0].item() == pytest.approx(5 / (1 - 0.98**2), rel=1e-4)


def test_gradient_accumulation_is_flat():
    p = Parameter(MEGABYTE)
    assert growth(lambda: (p * MEGABYTE).sum().backward(), 20, live_bytes, 10) < 6 * MIB


def test_an_unread_chain_flushes_itself():
    x = [tb.zeros((), device="reference")]

    def step():
        x[0] = x[0] + 1

    assert growth(step, 3 * flush.BACKLOG_CALLS, live_calls, 10_000) <= flush.BACKLOG_CALLS
    assert x[0].item() == 3 * flush.BACKLOG_CALLS


def test_unread_work_cannot_pin_unbounded_input():
    total = [tb.zeros(())]

    def step():
        total[0] = total[0] + tb.tensor(MEGABYTE)[0, 0]

    assert growth(step, 400, live_bytes, 50) < 130 * MIB
    assert total[0].item() == 400


def test_a_failing_value_does_not_stop_others_from_flushing():
    x = tb.ones(3, device="reference")
    total, bad = [x[0]], x[x.astype(tb.int64) + 5]

    def step():
        total[0] = total[0] + 1

    assert growth(step, 3 * flush.BACKLOG_CALLS, live_calls, 10_000) <= 2 * flush.BACKLOG_CALLS
    assert total[0].item() == 1 + 3 * flush.BACKLOG_CALLS
    with pytest.raises(IndexError):
        bad.numpy()


def test_iterating_a_functional_gradient_drags_no_tape():
    x = [tb.ones(3)]

    def step():
        value, gradient = tb.value_and_grad(lambda x: (x * x).sum())(x[0])
        x[0] = x[0] - 0.1 * gradient * value
        tb.eval(x)

    assert growth(step, 50, live_calls, 25) == 0


def test_programs_for_ever_new_shapes_are_forgotten():
    def programs_after(sizes):
        for size in sizes:
            (tb.zeros(size, device="reference") + 1).numpy()
        gc.collect()
        return sum(type(each) is ir.Program for each in gc.get_objects())

    full = programs_after(range(1, 2500))
    assert programs_after(range(2500, 5000)) < 1.2 * full


def test_the_gradient_of_a_loop_over_columns_takes_linear_memory(monkeypatch):
    reserved, reserve = [], Arena.reserve
    monkeypatch.setattr(Arena, "reserve", lambda self, nbytes: reserved.append(nbytes) or reserve(self, nbytes))
    steps, start = 64, pool.allocated
    z, h = Parameter(tb.zeros((16, steps, 128), device="cpu")), 0
    for t in range(steps):
        h = tb.tanh(h + z[:, t])
    h.sum().backward()
    assert (z.grad.numpy() == 1).all()
    assert max(reserved) + pool.allocated - start < 12 * 4 * z.size
