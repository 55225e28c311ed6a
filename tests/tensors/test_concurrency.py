"""Threads, `fork` and Ctrl-C."""

import contextlib
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import close, normal
from support.interrupts import interrupted

import tabane as tb
from tabane.ir import program
from tabane.tensors import graph
from tabane.tensors.guards import Watched
from tabane.tensors.modes import current_modes
from tabane.tensors.variables import Parameter, Variable

TIMEOUT = 120  # only so that a deadlock fails instead of hanging


def in_threads(work, device, count=4):
    def run(i):
        with tb.device(device):
            start.wait(TIMEOUT)
            return work(i)

    start, interval = threading.Barrier(count), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(run, range(count), timeout=TIMEOUT))
    finally:
        sys.setswitchinterval(interval)


def test_threads_train_their_own_models(device):
    def train(i):
        p = Parameter(np.full(3, i + 1.0))
        update = tb.compile(lambda g: p.assign(p - 0.005 * g).shape, atomic=True)
        for _ in range(100):
            p.grad = None
            (p * p).sum().backward()
            update(p.grad)
        return p.numpy()

    for i, found in enumerate(in_threads(train, device)):
        close(found, np.full(3, (i + 1) * 0.99**100), 1e-4)


def test_threads_share_pending_work_and_a_parameter(device):
    p = Parameter([1.0, 2.0])
    shared = [p.detach() * float(i) + 1 for i in range(100)]

    def work(_):
        for i, x in enumerate(shared):
            (p * x).sum().backward()
            assert x.tolist() == [i + 1, 2 * i + 1]

    in_threads(work, device)
    close(p.grad, [4 * 5050, 4 * 10_000])


def test_atomic_updates_from_many_threads_are_not_lost(device):
    count = Variable(0)
    increment = tb.compile(lambda: count.assign(count + 1).shape, atomic=True)
    increment()
    in_threads(lambda _: [increment() for _ in range(500)], device)
    assert count.item() == 2001


def test_a_reader_sees_whole_values_while_another_thread_updates(device):
    p = Parameter(np.zeros(1000))
    increment = tb.compile(lambda: p.assign(p + 1).shape, atomic=True)
    increment()

    def work(i):
        for _ in range(300):
            if i == 0:
                increment()
            else:
                assert len(set((p.numpy() if i == 1 else (p * 2).numpy()).tolist())) == 1

    in_threads(work, device, count=3)
    close(p, np.full(1000, 301))


def test_a_trace_in_one_thread_is_invisible_to_another(device):
    count, tracing, done = Variable(0), threading.Event(), threading.Event()

    @tb.compile
    def increment():
        count.assign(count + 1)
        tracing.set()
        done.wait(TIMEOUT)

    def work(i):
        if i == 0:
            return increment()
        try:
            tracing.wait(TIMEOUT)
            return count.item()
        finally:
            done.set()

    assert in_threads(work, device, count=2)[1] == 0
    assert count.item() == 1


def test_threads_trace_one_function_at_once(device):
    class Scale(Watched):
        def __init__(self, factor):
            self.factor = factor

        @tb.compile
        def __call__(self, x):
            return x * self.factor

    def work(i):
        return [Scale(tb.tensor(float(i + n)))(tb.ones(())).item() for n in range(20)]

    assert in_threads(work, device) == [list(range(i, i + 20)) for i in range(4)]


def test_modes_belong_to_their_thread(device):
    p, inside, shared = Parameter(1.0), threading.Barrier(4), tb.no_grad()

    def work(i):
        for _ in range(50):
            with shared if i % 2 else contextlib.nullcontext():
                inside.wait(TIMEOUT)
                tracked = (p * 2).requires_grad
                inside.wait(TIMEOUT)
        return tracked

    assert in_threads(work, device) == [True, False, True, False]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_computes_while_the_parent_is_busy(device):
    matrix, stop = normal(256, 256), threading.Event()
    x = tb.tensor(matrix)
    pending = x @ x

    def keep_busy():
        while not stop.is_set():
            (x @ x).numpy()

    def child():
        close(pending, matrix @ matrix, 1e-3)
        close(tb.random.uniform(3) * 0 + tb.tanh(x)[0, :3], np.tanh(matrix[0, :3]))

    (x @ x).numpy()
    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(3):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(TIMEOUT)
            process.kill()
            assert process.exitcode == 0
    finally:
        stop.set()
        busy.join()
    close(pending, matrix @ matrix, 1e-3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_traces_can_trace():
    inside, forked = threading.Event(), threading.Event()

    def stay_in_a_trace():
        with program._interning:
            inside.set()
            forked.wait(TIMEOUT)

    def child():
        close(tb.broadcast_to(tb.tensor([1.0, 2.0], device="reference"), (77, 2)) * 2, [[2, 4]] * 77)

    tracer, process = (
        threading.Thread(target=stay_in_a_trace),
        multiprocessing.get_context("fork").Process(target=child),
    )
    tracer.start()
    inside.wait(TIMEOUT)
    process.start()
    forked.set()
    tracer.join()
    process.join(TIMEOUT)
    process.kill()
    assert process.exitcode == 0


def lock_is_free():
    def probe():
        return graph.lock.acquire(blocking=False) and not graph.lock.release()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe).result()


def test_an_interrupted_read_can_be_repeated(device):
    def start():
        hidden = tb.tensor(np.arange(100.0)) * 2  # its operand may be overwritten
        return hidden, (hidden + 1).sum()

    start()[1].item(), tb.eval(start())
    for point in itertools.count():
        hidden, total = start()
        stopped = interrupted(total.item, point)
        assert total.item() == 10_000
        close(hidden, 2 * np.arange(100))
        if not stopped:
            break
    assert point > 10 and lock_is_free()


def test_an_interrupted_training_step_happens_wholly_or_not_at_all(device):
    a, b, count = Parameter(np.zeros(100)), Parameter(np.zeros(100)), Variable(0)

    @tb.compile(atomic=True)
    def update(to_a, to_b):
        a.assign(a + to_a)
        b.assign(b + to_b)
        count.assign(count + 1)

    def step():
        a.grad = b.grad = None
        (a + 2 * b).sum().backward()
        update(a.grad, b.grad)

    step(), step()
    modes = current_modes()
    for point in itertools.count():
        before = count.item()
        stopped = interrupted(step, point)
        steps = count.item()
        assert steps - before in (0, 1)
        assert (set(a.tolist()), set(b.tolist())) == ({steps}, {2 * steps})
        if not stopped:
            break
    assert point > 50 and lock_is_free() and current_modes() is modes


def test_an_interrupted_backward_pass_adds_every_gradient_or_none(device):
    def start():
        a, b = Parameter(1.0), Parameter(2.0)
        a.grad = b.grad = 10.0
        return a, b, a * b

    start()[2].backward(), start()[2].backward()
    for point in itertools.count():
        a, b, loss = start()
        stopped = interrupted(loss.backward, point)
        assert (a.grad.item(), b.grad.item(), loss.item()) in [(10, 10, 2), (12, 11, 2)]
        if not stopped:
            break


def test_an_interrupted_trace_leaves_no_mark(device):
    p, modes = Parameter(1.0), current_modes()

    def function():
        p.assign(p + 1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tb.compile(function)()
    assert (p.item(), current_modes()) == (1, modes)
