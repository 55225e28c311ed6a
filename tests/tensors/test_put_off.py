"""A batch's backward pass and the update after it run in the background, and nobody can tell."""

import multiprocessing
import threading
import tracemalloc

import numpy as np
import pytest
from support.arrays import close, normal
from support.interrupts import PACKAGE, at_every_line, handled, interrupted

import tabane as tb
from tabane import nn, optim
from tabane.devices.cpu import CpuDevice
from tabane.runtime.queue import queue

WIDTH = 128
TWO_THREADS = CpuDevice("two threads", threads=2)


@pytest.fixture(autouse=True)
def two_threads():
    with tb.device(TWO_THREADS):
        yield


class Counting:
    """Each step adds 12 to every weight."""

    def __init__(self):
        self.weight = nn.Parameter(np.zeros((WIDTH, WIDTH)))
        self.optimizer = optim.SGD([self.weight], lr=1)

    def differentiate(self):
        self.optimizer.zero_grad()
        tb.stack([(tb.tensor(np.full(WIDTH, -1.0)) @ self.weight).sum() for _ in range(12)]).sum().backward()

    def step(self):
        self.differentiate()
        self.optimizer.step()

    def whole_steps(self):
        [value] = np.unique(self.weight.detach().numpy())
        assert value % 12 == 0
        return value // 12


def test_the_update_joins_the_backward_pass_and_stays_in_place():
    model = Counting()
    model.step()
    address = model.weight._value.data.address
    model.differentiate()
    assert queue.unfinished.is_open
    script = queue.unfinished.uses
    model.optimizer.step()
    assert queue.unfinished.uses is script and model.weight._value.data.address == address
    assert model.whole_steps() == 2


def test_a_snapshot_and_the_gradient_outlive_the_update():
    model = Counting()
    model.step()
    model.differentiate()
    snapshot = model.weight.detach()
    model.optimizer.step()
    assert (snapshot.numpy() == 12).all() and (model.weight.grad.numpy() == -12).all() and model.whole_steps() == 2


def trained(optimizer_class, accumulate, clip, sort):
    tb.seed(0)
    rng, losses = np.random.default_rng(0), []
    model = nn.ModuleList([nn.Embedding(20, 16), nn.GRU(16, 16)])
    optimizer = optimizer_class(model.parameters(), lr=0.01)

    def loss_of(ids):
        states = model[1](model[0](ids))[0]
        return (tb.sort(states)[:, :3] if sort else states).sum()

    for _ in range(5):
        optimizer.zero_grad()
        for _ in range(accumulate):
            loss = tb.stack([loss_of(rng.integers(20, size=rng.integers(1, 5))) for _ in range(24)]).mean()
            loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return [np.array(losses), *(p.detach().numpy() for p in model.parameters())]


@pytest.mark.parametrize(
    "recipe", [(optim.SGD, 1, False, False), (optim.Adam, 2, True, False), (optim.SGD, 1, True, True)]
)
def test_training_agrees_with_the_reference_and_repeats(recipe):
    found, again = trained(*recipe), trained(*recipe)
    with tb.device("reference"), tb.eager():
        expected = trained(*recipe)
    for a, b, c in zip(found, again, expected, strict=True):
        np.testing.assert_array_equal(a, b)
        close(a, c, 1e-3)


def test_runs_that_cannot_wait_leave_no_copies_of_the_script():
    layer = nn.Linear(16, 16)

    def peak(depth):
        def example(h):
            for _ in range(depth):
                h = tb.tanh(layer(h) + tb.cumsum(h, 0))
            return h.sum()

        loss = tb.stack([example(tb.tensor(row)) for row in normal(32, 16)]).sum()
        loss.item()
        tracemalloc.start()
        try:
            loss.backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(160), peak(40)  # compiling takes memory too
    assert peak(160) < 6 * peak(40)


def test_a_thread_that_reads_is_not_taken_for_a_signal_handler():
    model, asked = Counting(), []
    model.differentiate()
    asker = threading.Thread(target=lambda: asked.append(queue.is_interrupted()))
    own = []

    def handler():
        own.append(queue.is_interrupted())
        asker.start()
        asker.join(0.2)

    assert handled(model.weight.grad.numpy, handler, 5, f"{PACKAGE}/devices/cpu/script")
    asker.join()
    assert (own, asked) == ([True], [False])


def test_a_handler_sees_whole_steps():
    model, other = Counting(), tb.tensor(normal(9, 9))

    def trial(point):
        before, seen = model.whole_steps(), []
        model.differentiate()

        def handler():
            seen.append(model.whole_steps())
            close(other @ other, normal(9, 9) @ normal(9, 9), 1e-4)

        reached = handled(lambda: (model.optimizer.step(), model.differentiate(), tb.eval()), handler, point)
        assert set(seen) <= {before, before + 1} and model.whole_steps() == before + 1
        assert (model.weight.grad.numpy() == -12).all()
        return reached

    at_every_line(trial)


def test_an_interrupted_step_is_made_once_or_not_at_all():
    model = Counting()

    def trial(point):
        before = model.whole_steps()
        reached = interrupted(lambda: (model.step(), tb.eval()), point) if point >= 0 else model.step()
        assert queue.settle is None and TWO_THREADS._machine.script is None
        assert model.whole_steps() - before in ((0, 1) if reached else (1,))
        return reached

    at_every_line(trial)


def test_another_thread_reads_whole_steps_and_gradients():
    model, stop, seen = Counting(), threading.Event(), []

    def read():
        while not stop.is_set():
            gradient = model.weight.grad
            weights = model.weight.detach().numpy()
            seen.append(np.ptp(weights) == 0 and (gradient is None or (gradient.numpy() == -12).all()))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for _ in range(200):
            model.step()
    finally:
        stop.set()
        reader.join()
    assert seen and all(seen) and model.whole_steps() == 200


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_the_gradient():
    model = Counting()
    model.differentiate()
    child = multiprocessing.get_context("fork").Process(target=lambda: close(model.weight.grad.max(), -12))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
