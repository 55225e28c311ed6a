"""The thread pool: any number of threads gives the same bits."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import tabane as tb
from tabane.devices.cpu import CpuDevice
from tabane.devices.cpu.target import thread_count


def parallel_work(device):
    rng = np.random.default_rng(0)
    with tb.device(device):
        x, w = (tb.tensor(rng.normal(size=shape), requires_grad=True) for shape in [(6, 130, 96), (96, 96)])
        h = tb.tanh(x @ w)
        mixed = tb.attention(h, x, x, causal=True)[rng.integers(6, size=20)]
        loss = tb.softmax(mixed).var(0).sum() + mixed.mean()
        loss.backward()
        return [each.numpy().tobytes() for each in (loss, x.grad, w.grad)]


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_bits_do_not_depend_on_the_threads(threads):
    expected = parallel_work(CpuDevice("one thread", threads=1))
    device = CpuDevice(f"{threads} threads", threads=threads)
    for pause in [0] * 20 + [0.05, 0, 0.05]:  # long enough for the workers to fall asleep
        time.sleep(pause)
        assert parallel_work(device) == expected


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("TABANE_NUM_THREADS", "3")
    assert thread_count() == 3
    monkeypatch.setenv("TABANE_NUM_THREADS", "")
    assert 1 <= thread_count() <= os.cpu_count()


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("TABANE_NUM_THREADS", setting)
    with pytest.raises(tb.DeviceError, match=f"TABANE_NUM_THREADS.*{setting}"):
        thread_count()


def test_a_process_exits_cleanly_while_workers_spin():
    script = "import tabane as tb; x = tb.ones((512, 512)); print((x @ x).sum().item())"
    environment = os.environ | {"TABANE_NUM_THREADS": "4", "TABANE_DEVICE": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{512.0**3}\n", "")
