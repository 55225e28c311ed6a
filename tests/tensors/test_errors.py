"""Errors point at the user's line, and leave the graph usable."""

import sys

import numpy as np
import pytest
from support.arrays import close

import tabane as tb
from tabane.tensors import flush
from tabane.tensors.variables import Parameter, Variable


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x @ tb.ones((4, 5)), tb.ShapeError, r"matmul .* \(2, 3\) @ \(4, 5\)"),
        (lambda x: x + tb.ones(4), tb.ShapeError, r"add .* \(2, 3\) and \(4,\)"),
        (lambda x: x.reshape(4), tb.ShapeError, r"reshape .* \(2, 3\)"),
        (lambda x: x.sum(2), tb.ShapeError, r"sum .* axis 2 for shape \(2, 3\)"),
        (lambda x: x & x, tb.DTypeError, "bitwise_and .* float32.*astype"),
        (lambda x: x + "text", tb.DTypeError, "text"),
        (lambda x: x[2], IndexError, "2 is out of range .* size 2"),
        (lambda x: x[[0, -3]], IndexError, "-3 is out of range"),
        (lambda x: x[tb.tensor([5])], IndexError, "5 is out of range"),
        (lambda x: tb.one_hot(4, 4), IndexError, "4 is out of range"),
        (lambda x: x.astype(tb.uint8) + 256, OverflowError, "256 does not fit uint8"),
        (lambda x: x.to("abacus"), tb.DeviceError, "abacus"),
        (lambda x: x.item(), tb.ShapeError, r"\(2, 3\)"),
        (lambda x: x.sum(-1, True), TypeError, r"x.sum\(-1, keepdims=True\)"),
        (lambda x: x.mean(-1, True), TypeError, r"x.mean\(-1, keepdims=True\)"),
        (lambda x: x.prod(0, False), TypeError, r"x.prod\(0, keepdims=False\)"),
        (lambda x: tb.ones((2**40, 2**40)), tb.ShapeError, r"\(1099511627776, 1099511627776\) would take"),
        (lambda x: tb.ones((2**29, 1)) + tb.ones(2**29), tb.ShapeError, "would take 1 EiB"),
    ],
)
def test_a_mistake_raises_when_it_is_recorded(mistake, error, message):
    p = Parameter(np.ones((2, 3)))
    pending = p * 2
    for _ in range(2):
        with pytest.raises(error, match=message):
            mistake(pending)
    pending.sum().backward()
    close(pending, np.full((2, 3), 2))
    close(p.grad, np.full((2, 3), 2))


def test_operands_on_two_devices_raise():
    with pytest.raises(tb.DeviceError, match=r"cpu and reference.*\.to\(device\)"):
        tb.ones(2, device="cpu") + tb.ones(2, device="reference")


def test_a_computed_index_raises_at_each_read_and_names_its_line(device):
    x = tb.tensor([1.0, 2.0, 3.0])
    before = x * 2
    line = next_line()
    bad = before[tb.tensor([1]) + 2]
    for read in (bad, bad + 1, bad):
        with pytest.raises(IndexError, match="index 3 is out of range") as raised:
            read.numpy()
        assert line in str(raised.value)
    close(before, [2, 4, 6])


def test_a_failed_read_loses_no_operand(device):
    doubled = tb.tensor(np.ones(1000)) * 2  # it alone holds its operand, which may therefore be overwritten
    with pytest.raises(IndexError):
        doubled[doubled.sum().astype(tb.int64)].item()
    close(doubled, np.full(1000, 2))


def test_a_bad_index_is_reported_by_the_gradient_too(device):
    table = Parameter(np.ones((3, 2)))
    table[tb.tensor([1]) + 2].sum().backward()
    with pytest.raises(IndexError):
        table.grad.numpy()


def test_an_index_that_a_compiled_function_computes_names_the_call(device):
    lookup = tb.compile(lambda x, i: x[i + 1])
    line = next_line()
    bad = lookup(tb.ones(3), tb.tensor(2))
    with pytest.raises(IndexError) as raised:
        bad.item()
    assert line in str(raised.value)


@pytest.mark.parametrize("inside", [False, True])
def test_a_bad_index_during_an_atomic_update_changes_nothing(device, inside):
    p, count = Parameter(np.ones(1000)), Variable(0)

    @tb.compile(atomic=True)
    def step(given):
        count.assign(count + 1)
        p.assign(p * 2)
        p.assign(p + (p[given + 0] if inside else given))

    def attempt(index):
        index = tb.tensor(index) + 0
        step(index if inside else p[index])

    attempt(0)
    expected = p.numpy()
    with pytest.raises(IndexError, match="index 1000"):
        attempt(1000)
    close(p, expected)
    assert count.item() == 1
    attempt(0)
    p.sum().backward()
    assert count.item() == 2
    close(p.grad, np.ones(1000))


def test_training_goes_on_after_a_bad_batch(device):
    table, mean = Parameter(np.ones(3)), Variable(0.0)
    update = tb.compile(lambda g: table.assign(table - g).shape, atomic=True)

    def step(index):
        table.grad = None
        loss = table[tb.tensor(index) + 0]
        loss.backward()
        mean.assign(table.mean())
        update(table.grad)

    with pytest.raises(IndexError):
        step(3)
    step(1)
    close(table, [1, 0, 1])
    assert mean.item() == 1


def test_a_memory_error_gives_the_size():
    with pytest.raises(MemoryError, match="not enough memory for another 256 PiB"):
        tb.ones((1 << 28, 1 << 28), device="cpu").numpy()


def test_the_largest_unread_value_does_not_disturb_other_work():
    huge, total = tb.ones(2**58 - 1), tb.zeros(1)
    for _ in range(flush.BACKLOG_CALLS + 10):
        total = total + 1
    assert (total.item(), huge.ndim) == (flush.BACKLOG_CALLS + 10, 1)


def test_a_value_too_large_to_allocate_raises_and_loses_nothing(device):
    x = tb.tensor([1.0]) * 2
    with pytest.raises(MemoryError):
        (tb.zeros((1 << 28, 1 << 28)) + x).numpy()
    close(x, [2])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda p: p.assign([1.0]), tb.ShapeError, r"\(2,\), got \(1,\)"),
        (lambda p: setattr(p, "grad", tb.ones(3)), tb.ShapeError, r"\(2,\), got \(3,\)"),
        (lambda p: p.__iadd__(1), TypeError, "assign"),
        (lambda p: p.__setitem__(0, 1), TypeError, r"\.at\["),
        (lambda p: p.data, AttributeError, "assign"),
        (lambda p: p.convert_(tb.int32), tb.DTypeError, "only floats"),
    ],
)
def test_a_wrong_write_leaves_the_parameter_as_it_was(mistake, error, message):
    p = Parameter([1.0, 2.0])
    with pytest.raises(error, match=message):
        mistake(p)
    assert (p.tolist(), p.dtype, p.grad) == ([1, 2], tb.float32, None)
