"""Tensors among NumPy's functions, Python's protocols, DLPack and pickle."""

import copy
import ctypes
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tabane as tb
from tabane.tensors.variables import Parameter

NUMPY_DTYPES = [tb.bool, tb.int8, tb.uint16, tb.int32, tb.uint64, tb.float16, tb.float32, tb.float64]
COPIES = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


class Unversioned:
    """A producer from before DLPack 1."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_dlpack_with_numpy(dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)
    for source in (array, array.T[::2], array[:0], array[0, 0, ...]):
        assert_array_equal(tb.from_dlpack(source).numpy(), source, strict=True)
        assert_array_equal(np.from_dlpack(tb.tensor(source, dtype)), source, strict=True)
    assert_array_equal(tb.from_dlpack(Unversioned(array)).numpy(), array, strict=True)


def test_dlpack_carries_bfloat16():
    x = tb.tensor([1.5, -3e38], tb.bfloat16)
    for source in (x, Unversioned(x)):
        found = tb.from_dlpack(source)
        assert (found.dtype, found.tolist()) == (tb.bfloat16, x.tolist())
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = x.__dlpack__()
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    assert ctypes.string_at(address + 20, 2) == bytes([4, 16])  # dlpack.h: kDLBfloat, of 16 bits


def test_neither_side_of_an_exchange_can_change_a_tensor():
    array = np.zeros(4, np.float32)
    x = tb.from_dlpack(array)
    array[:] = 1
    np.from_dlpack(x)[:] = 2
    np.array(x)[:] = 3
    for view in (np.from_dlpack(x, copy=False), np.asarray(x)):
        assert not view.flags.writeable
    assert x.tolist() == [0] * 4


def test_a_view_outlives_its_tensor():
    views = [np.from_dlpack(tb.ones(64) + 1, copy=False), np.asarray(tb.ones(64) + 1)]
    gc.collect()
    tb.eval([tb.ones(64) + 2 for _ in range(8)])
    assert_array_equal(views, 2)


def test_from_dlpack_refuses_what_it_cannot_read():
    on_a_gpu = Unversioned(np.ones(2))
    on_a_gpu.__dlpack_device__ = lambda: (2, 0)
    with pytest.raises(tb.DeviceError, match="host memory"):
        tb.from_dlpack(on_a_gpu)
    with pytest.raises(TypeError, match=r"tb\.tensor"):
        tb.from_dlpack([1, 2])
    with pytest.raises(tb.DTypeError, match="complex"):
        tb.from_dlpack(np.ones(2, complex))


@pytest.mark.parametrize("duplicate", COPIES)
def test_copies_keep_the_value_dtype_device_and_hidden_batch(duplicate):
    for dtype in (tb.bfloat16, tb.float64, tb.uint8, tb.bool):
        plain = tb.tensor([[1, 0, 1], [0, 1, 1]], dtype, "reference")
        for x in (plain.T, tb.batched(plain)):
            found = duplicate(x)
            assert (found.shape, found.batch_size, found.device) == (x.shape, x.batch_size, x.device)
            assert_array_equal(found.numpy(), x.numpy(), strict=True)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copied_parameter_is_independent(duplicate):
    original = Parameter([1.0, 2.0])
    found = duplicate(original)
    found.sum().backward()
    original.assign([0.0, 0.0])
    assert type(found) is Parameter
    assert (found.tolist(), found.grad.tolist(), original.grad) == ([1, 2], [1, 1], None)
    assert not duplicate(original.requires_grad_(False)).requires_grad


def test_copies_keep_ties():
    weight = Parameter([1.0])
    for first, second in (copy.deepcopy([weight, weight]), pickle.loads(pickle.dumps([weight, weight]))):
        assert first is second is not weight


def test_numpy_operands_on_the_left_give_tensors_with_gradients():
    x, array = tb.tensor([1.0, 2.0], requires_grad=True), np.array([3.0, 4.0])
    for found in (array + x, array @ x, array**x, np.float64(2) * x, np.int8(2) - x, [3, 4] / x):
        assert isinstance(found, tb.Tensor) and found.requires_grad
    assert (array > x).tolist() == (np.float32(3) > x).tolist() == [True, True]


def test_numpy_functions_read_the_value():
    x = tb.tensor([1.0, 4.0])
    for found, expected in [
        (np.sqrt(x), [1, 2]),
        (np.concatenate([x, x]), [1, 4, 1, 4]),
        (np.array([x, x])[0], [1, 4]),
    ]:
        assert type(found) is np.ndarray
        assert found.tolist() == expected
    assert np.mean(x) == 2.5
    assert np.asarray(x, np.int8).dtype == np.int8


@pytest.mark.parametrize(
    ("function", "replacement"),
    [
        (np.sum, "tb.sum"),
        (np.exp, "tb.exp"),
        (np.abs, "tb.abs"),
        (np.linalg.norm, "tb.norm"),
        (lambda x: np.stack([tb.ones(2), x]), "tb.stack"),
        (lambda x: np.maximum(tb.ones(2), x), "tb.maximum"),
        (lambda x: np.multiply(np.ones(2), x), "tb.multiply"),
        (lambda x: np.average([1, 2], weights=x), "tb. functions"),
        (lambda x: np.exp(x.astype(tb.bfloat16)), "tb.exp"),
        (np.add.reduce, "tb. functions"),
    ],
)
def test_numpy_refuses_to_drop_a_gradient(function, replacement):
    p = Parameter([1.0, 2.0])
    for attempt in (function, tb.grad(function)):
        with pytest.raises(tb.GradientError, match=rf"use {replacement},.*\.detach\(\)"):
            attempt(p)
    with tb.no_grad():
        assert_array_equal(function(p), function(p.detach()))


def test_numpy_reads_a_tracked_tensor_where_no_gradient_is_lost():
    p, total = Parameter([1.0, 2.0]), np.zeros(2)
    assert np.asarray(p).tolist() == [1, 2] and np.zeros_like(p).tolist() == [0, 0]
    assert (np.argmax(p), np.shape(p), np.greater(p, 1).tolist()) == (1, (2,), [False, True])
    assert np.allclose(p, [1, 2]) and np.isfinite(p).all()
    assert type(np.sqrt(p[0].detach())) is np.float32
    total += p
    assert total.requires_grad


def test_python_protocols():
    x = tb.tensor([1.5, 2.0], tb.bfloat16)
    assert [float(each) for each in x] == x.tolist() == [1.5, 2]
    assert type(x[0].item()) is type(x.tolist()[0]) is float
    assert (len(x), int(x[0]), bool(x[0]), f"{x[0]:.2f}", 2 in x, 3 in x) == (2, 1, True, "1.50", True, False)
    assert "abc"[tb.tensor(1)] == "b"
    assert x not in (None, "text")
    assert repr(x) == "tensor([1.5, 2. ], dtype=bfloat16)"
    assert repr(tb.batched([1, 2])) == "tensor([1, 2], dtype=int64, batch_size=2)"
