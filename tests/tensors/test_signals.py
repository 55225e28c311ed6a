"""Signal handlers that read tensors, real interrupts, and the end of an update that is left in the background."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.arrays import close, normal
from support.interrupts import ENGINE, PACKAGE, at_every_line, handled

import tabane as tb
from tabane.devices.cpu import CpuDevice, launch_list
from tabane.runtime.queue import queue
from tabane.tensors import flush
from tabane.tensors.variables import Parameter, Variable

LARGE = 1 << 20  # elements: on two threads, an update of so many leaves a tail


@pytest.fixture(scope="module")
def two_threads():
    return CpuDevice("two threads", threads=2)


class Counting:
    """After n steps, `count` is n and each weight is n times its number."""

    def __init__(self, size):
        self.count, self.weights = Variable(0), [Parameter(np.zeros(size)) for _ in range(2)]

        @tb.compile(atomic=True)
        def update(gradients):
            self.count.assign(self.count + 1)
            for weight, gradient in zip(self.weights, gradients):
                weight.assign(weight + gradient)

        self.update = update

    def differentiate(self):
        a, b = self.weights
        a.grad = b.grad = None
        (a + 2 * b).sum().backward()
        return [a.grad, b.grad]

    def step(self):
        self.update(self.differentiate())

    def whole_steps(self):
        steps = self.count.item()
        for number, weight in enumerate(self.weights, 1):
            assert (weight.detach().numpy() == number * steps).all()
        return steps


def check_a_checkpoint_at_every_line(model, files):
    def trial(point):
        before, seen = model.whole_steps(), []
        model.step()
        reached = handled(model.step, lambda: seen.append(model.whole_steps()), point, files)
        assert set(seen) <= {before + 1, before + 2}
        assert model.whole_steps() == before + 2
        return reached

    at_every_line(trial)


def test_a_handler_sees_a_whole_step_from_within_its_flush(device):
    check_a_checkpoint_at_every_line(Counting(100), ENGINE)


def test_a_handler_sees_a_whole_step_while_it_is_assigned():
    check_a_checkpoint_at_every_line(Counting(100), f"{PACKAGE}/tensors/compile")


def test_a_handler_sees_a_whole_step_that_leaves_a_tail(two_threads):
    with tb.device(two_threads):
        check_a_checkpoint_at_every_line(Counting(LARGE), ENGINE)


def test_a_handler_and_the_work_that_it_interrupts_share_no_memory():
    def job(x):
        return (tb.cumsum(x @ x, 1) @ x + x @ x).numpy()

    arrays = normal(9, 9), normal(9, 9, seed=1)
    mine, other = map(tb.tensor, arrays)
    expected = [np.cumsum(x @ x, 1) @ x + x @ x for x in arrays]

    def trial(point):
        return handled(lambda: close(job(mine), expected[0], 1e-4), lambda: close(job(other), expected[1], 1e-4), point)

    at_every_line(trial)


def test_a_handler_leaves_the_tape_whole(device):
    p = Parameter(np.ones(50))

    def trial(point):
        x = tb.tensor(np.arange(50.0))
        loss, shifted = (p * x).sum(), x + 1
        del x  # only the tape keeps it from being overwritten
        reached = handled(lambda: tb.eval(loss, shifted), loss.item, point)
        p.grad = None
        loss.backward()
        close(p.grad, np.arange(50))
        close(shifted, np.arange(50) + 1)
        return reached

    at_every_line(trial)


@pytest.mark.parametrize("read_first", [False, True])
def test_a_handler_leaves_a_batch_whole(read_first):
    weight, rows, other = normal(5, 5), normal(12, 5), tb.tensor(normal(9, 9))
    p = Parameter(weight)

    def trial(point):
        p.grad = None
        loss = tb.stack([tb.tanh(tb.tensor(row) @ p @ p).sum() for row in rows]).sum()

        def action():
            if read_first:
                loss.item()
            loss.backward()

        def handler():
            close(loss, np.tanh(rows @ weight @ weight).sum(), 1e-4)
            close(other @ other @ other, np.linalg.matrix_power(normal(9, 9), 3), 1e-4)

        reached = handled(action, handler, point, (*ENGINE, f"{PACKAGE}/tensors/autobatch/batch"))
        slopes = 1 - np.tanh(rows @ weight @ weight) ** 2
        close(p.grad, (rows @ weight).T @ slopes + rows.T @ slopes @ weight.T, 1e-4)
        return reached

    at_every_line(trial, stride=7)


def test_a_handler_starts_no_sweep_inside_a_flush():
    def trial(point):
        x = tb.tensor(np.arange(50.0)) * 2 + 1
        reached = handled(x.numpy, lambda: flush.sweep(0), point)
        close(x, 2 * np.arange(50) + 1)
        return reached

    at_every_line(trial)


def test_a_result_is_not_committed_before_numpy_has_written_it():
    offsets = itertools.count()

    def trial(point):
        array = np.arange(50.0) + next(offsets)
        x = tb.cumsum(tb.tensor(array) * 2)
        return handled(x.numpy, lambda: close(x, np.cumsum(2 * array)), point)

    at_every_line(trial)


def test_releasing_a_result_runs_no_python():
    """Python would discard a KeyboardInterrupt that arrived there."""
    p, entered = Parameter([1.0, 2.0]), []
    held = [tb.stack([tb.tanh(p * tb.tensor([1.0, i])).sum() for i in range(12)]).sum()]
    held[0].item()
    try:
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
        held.clear()
    finally:
        sys.setprofile(None)
    assert entered == []


def test_a_real_interrupt_leaves_whole_steps(two_threads):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with tb.device(two_threads):
            model = Counting(LARGE)
            model.step(), model.step()
            for delay in np.random.default_rng(0).uniform(0, 0.01, 40):
                before, returned = model.whole_steps(), []
                sender = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
                with pytest.raises(KeyboardInterrupt):
                    sender.start()
                    for _ in range(20_000):
                        returned.append(model.step())
                assert model.whole_steps() - before - len(returned) in (0, 1)
    finally:
        signal.signal(signal.SIGINT, previous)


class TestLongLaunchLists:
    @pytest.fixture
    def native_calls(self, monkeypatch, request):
        """The launches of each native call, on a device for which any launch is long."""
        monkeypatch.setattr(launch_list, "WORK_BETWEEN_PAUSES", 1)
        device, calls = CpuDevice(request.node.name, threads=1), []
        pool = device._machine.pool
        start = pool.start

        def noted(address, first, last, offer):
            calls.append(last - first)
            return start(address, first, last, offer)

        pool.start = noted
        with tb.device(device):
            yield calls

    @staticmethod
    def chain(x, w):
        for _ in range(6):
            x = x @ w
        return x

    def test_they_return_to_python_and_can_be_abandoned_there(self, native_calls):
        def interrupt(frame, event, argument):
            if len(native_calls) == 3 and frame.f_code.co_name == "_run_native":
                raise KeyboardInterrupt

        w = tb.tensor(normal(9, 9) / 3)
        x = self.chain(w, w)
        with pytest.raises(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                x.numpy()
            finally:
                sys.setprofile(None)
        assert native_calls == [1, 1, 1]
        close(x, np.linalg.matrix_power(normal(9, 9) / 3, 7))

    def test_they_go_on_once_an_input_is_overwritten(self, native_calls):
        array = normal(9, 9) / 3
        w = tb.tensor(array)
        x = self.chain(self.chain(w, w) + tb.tensor(array), w)
        close(x, (np.linalg.matrix_power(array, 7) + array) @ np.linalg.matrix_power(array, 6))
        assert native_calls[0] == 1 and native_calls[-1] >= 7


class TestTheTail:
    @pytest.fixture
    def model(self, request):
        """One step is done but for its tail, which has no worker to take it: only waiting for it gets it run."""
        device = CpuDevice(request.node.name, threads=2)
        device._machine.pool.begin = lambda: None
        with tb.device(device):
            model = Counting(LARGE)
            model.step()
            assert queue.unfinished
            yield model
        queue.synchronize()

    @pytest.mark.parametrize("read", [tb.Tensor.numpy, np.asarray, np.from_dlpack, lambda x: (x * 1).numpy()])
    def test_a_read_waits_for_it(self, model, read):
        assert (read(model.weights[-1]) == 2).all()

    def test_saving_waits_for_it(self, model, tmp_path):
        tb.save(tmp_path / "weights", model.weights)
        assert [set(np.unique(x)) for x in tb.load(tmp_path / "weights")] == [{1}, {2}]

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_fork_waits_for_it(self, model):
        if not (child := os.fork()):
            try:
                os._exit(int(model.whole_steps() != 1))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0

    def test_exit_waits_for_it(self):
        script = """
import atexit
atexit.register(lambda: print(memory.min(), memory.max()))  # the first registered runs last
import numpy as np, tabane as tb
from tabane import nn
from tabane.devices.cpu import CpuDevice
from tabane.runtime.buffers import array_at

device = CpuDevice("no workers", threads=2)
device._machine.pool.begin = lambda: None
p = nn.Parameter(tb.tensor(np.zeros(1 << 20), device=device))
tb.compile(lambda: p.assign(p + 1).shape, atomic=True)()
memory = array_at(p._value.data.address, p._value.kind.type)
print(memory.min(), memory.max())
"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout, done.stderr) == (0, "0.0 0.0\n1.0 1.0\n", "")
