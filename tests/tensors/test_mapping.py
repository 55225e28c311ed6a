import contextvars
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tabane as tb
from tabane import nn
from tabane.tensors import graph, waiting


@pytest.fixture
def flushes(monkeypatch):
    """How many values each read of the graph asked for."""
    sizes, evaluate = [], waiting.evaluate
    monkeypatch.setattr(waiting, "evaluate", lambda values: (sizes.append(len(values)), evaluate(values)))
    with tb.device("reference"):
        yield sizes


def read(number=0):
    return (tb.tensor(number) + 0).item()


def collatz(n):
    x, steps = tb.tensor(n) + 0, 0
    while x != 1:
        x, steps = tb.where(x % 2 == 0, x // 2, 3 * x + 1), steps + 1
    return steps


def test_examples_branch_on_their_own_values(device):
    assert tb.map(collatz, [1, 2, 4, 5]) == [0, 1, 2, 5]


def test_each_round_is_one_flush_of_all_that_is_awaited(flushes):
    tb.map(collatz, [1, 2, 4, 5])
    assert flushes == [4, 3, 2, 1, 1, 1]


@pytest.mark.parametrize(
    "reader", [tb.Tensor.numpy, tb.Tensor.tolist, tb.eval, np.asarray, np.sum, repr, tb.nonzero, lambda x: x[x > 0]]
)
def test_every_kind_of_read_waits(flushes, reader):
    tb.map(lambda i: reader(tb.ones(2) * i), range(3))
    assert flushes == [3]


def test_a_known_value_does_not_wait():
    known, order = tb.tensor(1.0), []
    tb.map(lambda i: (order.append(i), known.item(), tb.eval(known), order.append(i)), range(2))
    assert order == [0, 0, 1, 1]


def test_nested_maps_share_their_rounds(flushes):
    assert tb.map(lambda i: tb.map(read, range(i)), range(4)) == [[], [0], [0, 1], [0, 1, 2]]
    assert flushes == [6]


def test_inputs():
    assert tb.map(read, []) == []
    assert tb.map(read, (read(i) for i in range(3))) == [0, 1, 2]
    assert tb.map(float, tb.arange(2.0)) == [0.0, 1.0]
    with pytest.raises(TypeError, match="function first"):
        tb.map([1, 2], read)


def test_modes_are_inherited_and_do_not_leak():
    p, shared = nn.Parameter(1.0), tb.no_grad()

    def example(i):
        with shared if i % 2 else tb.enable_grad():
            for _ in range(i):
                read()
            inside = (p * 2).requires_grad
        return inside, (p * 2).requires_grad, tb.zeros(()).dtype

    with tb.default_dtype("float64"):
        assert tb.map(example, range(4)) == [(i % 2 == 0, True, tb.float64) for i in range(4)]
    assert (p * 2).requires_grad


def test_eager_examples_have_nothing_to_wait_for():
    order = []
    with tb.eager():
        assert tb.map(lambda i: (order.append(i), read(i), order.append(i))[1], range(2)) == [0, 1]
    assert order == [0, 0, 1, 1]


def draws(count, reading=False):
    found = []
    for _ in range(count):
        found.append(tb.random.uniform(()))
        if reading:
            read()
    return found


def seeded(function, *args):
    """Its numbers, and the caller's next one."""
    tb.seed(1)
    return tb.tensors.trees.tree_map(float, (function(*args), tb.random.uniform(())))


def test_a_stream_depends_only_on_the_seed_and_the_position(flushes):
    plain, after = seeded(tb.map, draws, [3, 3, 3])
    assert seeded(tb.map, lambda n: draws(n, reading=True), [3, 3, 3]) == (plain, after)
    assert seeded(tb.map, draws, [1, 3]) == ([plain[0][:1], plain[1]], after)
    assert after == seeded(draws, 1)[1]
    assert len({*np.ravel(plain), after, *map(float, tb.map(draws, [3])[0])}) == 13


def test_seeding_in_an_example_touches_only_its_stream(flushes):
    plain, after = seeded(tb.map, draws, [1, 1])
    found = seeded(tb.map, lambda i: (tb.seed(7) if i == 0 else None, read(), draws(1))[2], range(2))
    tb.seed(7)
    assert found == ([[float(draws(1)[0])], plain[1]], after)


def test_compiling_does_not_change_the_streams(flushes):
    def inner(n):
        return draws(1), tb.map(draws, [n, 1])

    def outer(example):
        return draws(1), tb.map(example, [2, 1]), draws(1)

    expected = seeded(outer, inner)
    compiled_inner, compiled = tb.compile(inner), tb.compile(outer)
    for _ in range(2):
        assert seeded(outer, compiled_inner) == expected
        assert seeded(compiled, inner) == expected
        assert seeded(compiled, compiled_inner) == expected
    assert tb.tensors.trees.tree_map(float, compiled(inner)) != expected[0]


def test_a_read_in_a_trace_raises_and_names_its_example(flushes):
    def second_reads(x):
        return tb.map(lambda i: (x * 2).item() if i else x, range(2))

    for transform in (tb.compile, tb.vmap):
        with pytest.raises(tb.TraceError) as caught:
            transform(second_reads)(tb.ones(1))
        assert "example 1 " in caught.value.__notes__[0]


def test_gradients_inside_and_through_examples(flushes):
    p = nn.Parameter(2.0)

    def piecewise(x):
        return x * x if x * 1 > 2 else -x

    def example(x):
        loss = piecewise(p * x)
        read()
        loss.backward()
        return tb.grad(piecewise)(tb.tensor(x)).item()

    assert tb.map(example, [0.5, 3.0, 4.0]) == [-1, 6, 8]
    assert p.grad.item() == -0.5 + 36 + 64
    assert tb.grad(lambda x: sum(tb.map(piecewise, x)))(tb.tensor([1.0, 3.0])).tolist() == [-1, 6]


def test_no_example_waits_while_it_holds_the_lock(flushes):
    def example(i):
        with graph.lock:
            return read(i)

    assert tb.map(example, range(2)) == [0, 1]
    assert flushes == [1, 1]


@pytest.mark.parametrize("error", [KeyError, StopIteration, KeyboardInterrupt])
@pytest.mark.parametrize("rounds", [0, 1])
def test_an_error_unwinds_the_others(flushes, error, rounds):
    started, ended = [], []

    def suspended(i):
        started.append(i)
        try:
            with tb.no_grad():
                for _ in range(rounds if i == 2 else 5):
                    read()
                raise error
        finally:
            ended.append(read(i))

    with pytest.raises(error) as caught:
        tb.map(lambda i: tb.map(suspended, [i]) if i == 1 else suspended(i), range(4))
    assert sorted(ended) == started == [0, 1, 2, 3]
    if error is not KeyboardInterrupt:
        assert caught.value.__notes__ == ["Raised by example 2 of tb.map (of 4, counting from 0)."]
    assert (nn.Parameter(1.0) * 2).requires_grad


def test_later_examples_do_not_start_after_an_error():
    started = []
    with pytest.raises(ZeroDivisionError):
        tb.map(lambda i: (started.append(i), 1 / (1 - i), read()), range(3))
    assert started == [0, 1]


def test_an_interrupted_flush_unwinds_every_example(monkeypatch):
    def interrupted(values):
        raise KeyboardInterrupt

    def example(i):
        try:
            read()
        finally:
            ended.append(i)
            if i == 0:
                raise KeyboardInterrupt  # pressed twice

    ended = []
    monkeypatch.setattr(waiting, "evaluate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tb.map(example, range(3))
    assert ended == [0, 1, 2]


def test_a_failure_while_unwinding_does_not_hide_the_first():
    def example(i):
        try:
            read() if i == 0 else {}["first"]
        finally:
            1 / i

    with pytest.raises(KeyError) as caught:
        tb.map(example, range(2))
    assert "example 1 " in caught.value.__notes__[0]
    assert "ZeroDivisionError" in caught.value.__notes__[1] and "example 0 " in caught.value.__notes__[1]


def test_a_computed_bad_index_is_raised_in_its_own_example(device):
    table = tb.tensor([10, 20, 30])

    def look_up(i):
        return table[tb.tensor(i) + 1].item()

    def forgiving(i):
        try:
            return look_up(i)
        except IndexError:
            return None

    with pytest.raises(IndexError, match="index 8 ") as caught:
        tb.map(lambda each: tb.map(look_up, each), [[0], [1, 0, 7]])
    assert [note.split()[3] for note in caught.value.__notes__] == ["2", "1"]
    assert tb.map(forgiving, [0, 7, 1]) == [20, None, 30]


def test_threads_map_independently():
    def work(start):
        with tb.device("reference"):
            return tb.map(collatz, [start, 2 * start])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, [3, 5, 6])) == [[7, 8], [5, 6], [8, 9]]


def test_a_copy_of_an_examples_context_reads_by_itself():
    def example(i):
        found, context = [], contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=(lambda: found.append(read(i)),))
        thread.start()
        thread.join()
        return found, context

    (first, context), (second, _) = tb.map(example, range(2))
    assert (first, second, context.run(read, 2)) == ([0], [1], 2)
    assert tb.map(lambda i: context.run(read, i), [3]) == [3]


def test_deep_recursion(flushes):
    class Descend(nn.Module):
        def forward(self, depth):
            return self(depth - 1) + 1 if depth else read()

    assert tb.map(Descend(), [250] * 20) == [250] * 20
    with pytest.raises(RecursionError) as caught:
        tb.map(Descend(), [1, -1])
    assert "example 1 " in caught.value.__notes__[0]


def test_nothing_outlives_a_map(flushes):
    def example(i):
        x = tb.ones(3) * i
        x.numpy()
        return weakref.ref(x._value)

    gc.disable()
    try:
        assert [reference() for reference in tb.map(example, range(2))] == [None, None]
    finally:
        gc.enable()


def test_greenlet_is_imported_on_use():
    subprocess.run([sys.executable, "-c", "import sys, tabane; assert 'greenlet' not in sys.modules"], check=True)
