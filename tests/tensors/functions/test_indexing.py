import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import tabane as tb


@st.composite
def shapes_and_indices(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5) | st.just((23, 2)))
    common = draw(st.sampled_from([(), (0,), (1,), (3,), (2, 3)]))
    groups, axis, masked = [], 0, False
    while axis < len(shape):
        size, width = shape[axis], 1
        forms = ["slice"] * 2 + ["integer", "array"] * bool(size) + ["mask"] * (not masked)
        match draw(st.sampled_from(forms)):
            case "slice":
                bound = st.none() | st.integers(-size - 2, size + 2)
                item = slice(draw(bound), draw(bound), draw(st.sampled_from([None, 1, 2, 3, -1, -2])))
            case "integer":
                item = draw(st.integers(-size, size - 1))
            case "array":
                own = draw(st.sampled_from([common, common[-1:], ()]))
                dtype = draw(st.sampled_from(["int64", "int8"]))
                item = draw(hnp.arrays(dtype, own, elements=st.integers(-size, size - 1)))
            case _:
                width, masked = draw(st.integers(1, 2)), True
                item = draw(hnp.arrays(bool, shape[axis : axis + width]))
        groups.append(item)
        axis += width
    start = draw(st.integers(0, len(groups)))
    stop = draw(st.integers(start, len(groups)))
    items = draw(st.sampled_from([groups, groups[:start], [*groups[:start], ..., *groups[stop:]]]))
    for _ in range(draw(st.integers(0, 2))):
        items.insert(draw(st.integers(0, len(items))), None)
    return shape, items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def with_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(with_tensors, index))
    return tb.tensor(index) if isinstance(index, np.ndarray) else index


def check_against_numpy(shape, index, mode):
    rng = np.random.default_rng(0)
    x = rng.integers(-99, 99, shape).astype(np.float32)
    try:
        expected = x[index]
    except IndexError:
        with pytest.raises(IndexError):
            tb.tensor(x)[index]
        return
    np.testing.assert_array_equal(tb.tensor(x)[index].numpy(), expected, strict=True)
    np.testing.assert_array_equal(tb.batched([x, -x])[with_tensors(index)].numpy(), [expected, -expected])

    update = rng.integers(-99, 99, expected.shape[rng.integers(2) :]).astype(np.float32)
    combine = {"set": lambda old, new: new, "add": np.add, "max": max, "min": min}[mode]
    changed, places = x.flatten(), np.arange(x.size).reshape(shape)[index]
    for place, value in zip(np.ravel(places), np.broadcast_to(update, expected.shape).flat):
        changed[place] = combine(changed[place], value)
    found = getattr(tb.tensor(x).at[with_tensors(index)], mode)(update)
    np.testing.assert_array_equal(found.numpy(), changed.reshape(shape), strict=True)

    gradient = tb.grad(lambda x: x[index].sum())(x)
    np.testing.assert_array_equal(gradient.numpy().ravel(), np.bincount(np.ravel(places), minlength=x.size))


def test_reads_updates_and_gradients_match_numpy(device):
    @settings(max_examples=1000 if device == "reference" else 40, derandomize=True, deadline=None, database=None)
    @given(shapes_and_indices(), st.sampled_from(["set", "add", "max", "min"]))
    def check(case, mode):
        check_against_numpy(*case, mode)

    check()


def test_lists_ranges_and_numpy_integers_are_indices():
    x = np.arange(12).reshape(3, 4)
    for index in ([2, 0], [], range(2), np.int8(-1), np.uint64(2), [True, False, True], ([[0], [1]], [1, 2])):
        np.testing.assert_array_equal(tb.tensor(x)[index].numpy(), x[index], strict=True)
    assert tb.tensor(x)[[tb.tensor(2), 0], 0].tolist() == [8, 0]
    assert tb.tensor(x)[0, tb.tensor(1) : tb.tensor(3)].tolist() == [1, 2]


def test_repeated_rows_accumulate_their_gradients():
    table = tb.tensor(np.ones((3, 1)), requires_grad=True)
    table[[2, 0, 2, 2]].sum().backward()
    assert table.grad.tolist() == [[1], [0], [3]]


def test_an_empty_selection_has_a_zero_gradient():
    x = tb.tensor([1.0, 2.0], requires_grad=True)
    x[x > 5].sum().backward()
    assert x.grad.tolist() == [0, 0]


def test_a_scalar_update_through_a_mask_reads_nothing():
    assert tb.compile(lambda x: x.at[x < 0].set(0))(tb.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x.at[i].add(1),
        lambda x, i: tb.take(x, i, 0),
        lambda x, i: tb.take_along_axis(x[0], i, 0),
        lambda x, i: tb.one_hot(i, 4),
        lambda x, i: tb.segment_sum(x[:2], i, 4),
        lambda x, i: tb.segment_softmax(x[:2], i, 4),
    ],
)
def test_a_bad_host_index_raises_at_once_and_a_computed_one_when_read(use):
    x = tb.ones((4, 4))
    for bad in (4, -5):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 4"):
            use(x, [0, bad])
    pending = use(x, tb.tensor([0, 2]) * 2)
    with pytest.raises(IndexError, match=r"index 4 .*test_indexing\.py"):
        pending.numpy()
    assert x.sum().item() == 16


def test_nonzero():
    x = np.array([[0, 2.5, np.nan], [-0.0, 0, 1]])
    assert [each.tolist() for each in tb.nonzero(x)] == [each.tolist() for each in np.nonzero(x)]
    assert tb.tensor(x)[tb.nonzero(x == 7)].shape == (0,)
