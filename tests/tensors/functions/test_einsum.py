import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tabane as tb
from tabane import ir


@st.composite
def equations(draw):
    sizes = {label: draw(st.sampled_from([2, 3, 4, 1, 0])) for label in "abcZ"}
    subscripts, shapes = [], []
    for _ in range(draw(st.integers(1, 4))):
        own = {label: draw(st.sampled_from([size, size, size, 1])) for label, size in sizes.items()}
        labels = draw(st.lists(st.sampled_from("abcZ"), max_size=4))
        shape = [own[label] for label in labels]
        if (hidden := draw(st.sampled_from([None, None, (), (3,), (2, 1), (2, 3)]))) is not None:
            at = draw(st.integers(0, len(labels)))
            labels[at:at], shape[at:at] = ["..."], hidden
        subscripts.append("".join(labels))
        shapes.append(shape)
    text = ",".join(subscripts)
    if draw(st.booleans()):
        output = [label for label in sizes if label in text and draw(st.booleans())] + ["..."] * ("..." in text)
        text += " -> " + "".join(draw(st.permutations(output)))
    return text, shapes


def test_random_equations_match_numpy(device):
    @settings(max_examples=600 if device == "reference" else 30, derandomize=True, deadline=None, database=None)
    @given(equations(), st.sampled_from(["float32", "int64", "int8", "bool"]))
    def check(equation, dtype):
        text, shapes = equation
        rng = np.random.default_rng(0)
        operands = [rng.integers(-2, 4, shape).astype(dtype) for shape in shapes]
        np.testing.assert_array_equal(tb.einsum(text, *operands).numpy(), np.einsum(text, *operands), strict=True)

    check()


@pytest.mark.parametrize(
    ("text", "shapes", "largest"),
    [
        ("ij,jk,kl,l->i", [(50, 50), (50, 50), (50, 50), (50,)], 50),
        ("i,k,ij,jk->", [(50,), (50,), (50, 50), (50, 50)], 50),
        ("ir,rj,bi->bj", [(50, 2), (2, 50), (3, 50)], 150),
    ],
)
def test_the_order_keeps_products_small(text, shapes, largest):
    program = tb.einsum(text, *map(tb.ones, shapes))._value.call.operation.program
    assert max(x.size for x in program.nodes if x.primitive in (ir.matmul, ir.multiply)) == largest


def test_16_bit_floats_are_rounded_only_at_the_end():
    x = tb.full(4, 300, tb.float16)
    assert tb.einsum("i,i,->", x, x, 2.0**-10).item() == np.float16(4 * 300 * 300 / 1024)
