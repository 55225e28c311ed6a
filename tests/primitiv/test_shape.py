import pytest

from tabane.primitiv import Shape


def test_trailing_ones_vanish():
    assert Shape([3, 1]) == Shape([3]) != Shape([1, 3])
    assert Shape([1, 1]) == Shape() != Shape([], 2)
    assert [Shape([2, 1, 3])[i] for i in (0, 1, 2, 3, 100)] == [2, 1, 3, 1, 1]


def test_sizes_and_text():
    shape = Shape([2, 3, 1], 4)
    assert (shape.dims(), shape.depth(), shape.batch(), shape.volume(), shape.size()) == ([2, 3], 2, 4, 6, 24)
    assert [shape.lower_volume(dim) for dim in range(4)] == [1, 2, 6, 6]
    assert (str(shape), repr(shape), str(Shape())) == ("[2,3]x4", "Shape([2, 3], 4)", "[]x1")


def test_predicates():
    shapes = [Shape([], 2), Shape([2]), Shape([1, 2]), Shape([1, 1, 2])]
    assert [s.is_scalar() for s in shapes] == [s.has_batch() for s in shapes] == [True, False, False, False]
    assert [s.is_column_vector() for s in shapes] == [True, True, False, False]
    assert [s.is_matrix() for s in shapes] == [True, True, True, False]
    assert [Shape([], 2).has_compatible_batch(Shape([], n)) for n in (1, 2, 3)] == [True, True, False]
    assert Shape([2], 3).has_same_dims(Shape([2])) and not Shape([2]).has_same_dims(Shape([1, 2]))
    assert [Shape([2, 3]).has_same_loo_dims(Shape([2]), dim) for dim in range(3)] == [False, True, False]


def test_resizing_copies_and_updating_mutates():
    shape = Shape([2, 3], 4)
    assert (shape.resize_dim(1, 1), shape.resize_dim(3, 5)) == (Shape([2], 4), Shape([2, 3, 1, 5], 4))
    assert shape.resize_batch(1) == Shape([2, 3]) and shape == Shape([2, 3], 4)
    shape.update_dim(0, 7)
    shape.update_batch(2)
    assert shape == Shape([7, 3], 2)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda: Shape([2, 0])),
        (RuntimeError, lambda: Shape([2], 0)),
        (RuntimeError, lambda: Shape([-1])),
        (RuntimeError, lambda: Shape([2] * 9)),
        (RuntimeError, lambda: Shape().resize_dim(8, 2)),
        (TypeError, lambda: Shape([2.0])),
        (TypeError, lambda: Shape(2)),
        (TypeError, lambda: list(Shape())),
    ],
)
def test_bad_shapes_raise(error, call):
    with pytest.raises(error):
        call()
