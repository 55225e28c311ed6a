"""Views against NumPy's own strided arrays."""

import numpy as np
from hypothesis import given, settings, strategies as st

from tabane.compiler.views import View
from tabane.ir.types import Type, int64


def positions(view):
    return view.offset + sum(index * stride for index, stride in zip(np.indices(view.shape), view.strides))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_movements_reach_the_elements_that_numpy_does(shape, random):
    array = np.arange(np.prod(shape)).reshape(shape)
    view = View.fresh(Type(array.shape, int64))
    for _ in range(5):
        axes = random.sample(range(array.ndim), array.ndim)
        move = random.choice(["transpose", "slice", "broadcast", "reshape"])
        if move == "transpose":
            array, view = array.transpose(axes), view.transposed(axes)
        elif move == "slice":
            window = slice(random.randrange(array.shape[axes[0]]), None, random.choice([1, 2, -1]))
            taken = range(array.shape[axes[0]])[window]
            array = array[(slice(None),) * axes[0] + (window,)]
            view = view.sliced(axes[0], taken.start, len(taken), taken.step)
        elif move == "broadcast":
            array, view = np.broadcast_to(array, (2, *array.shape)), view.broadcast((2, *array.shape))
        else:
            first = random.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
            reshaped = array.reshape(first, 1, -1)
            found = view.reshaped(reshaped.shape)
            assert (found is not None) == np.shares_memory(reshaped, array)
            if found:
                array, view = reshaped, found
        np.testing.assert_array_equal(positions(view), array)
