import numpy as np
import pytest

import tabane as tb
from tabane import nn


def test_the_graph_is_drawn_and_nothing_is_computed():
    y = tb.tanh(nn.Parameter([1.0, 2.0]) * 3)
    dot = tb.graphviz({"y": y})
    assert [line.strip() for line in dot.splitlines()] == [
        "digraph tabane {",
        "node [shape=box];",
        'value0 [label="data\\nfloat32[2]", shape=ellipse];',
        'value1 [label="3", shape=plaintext];',
        'call0 [label="multiply", style=dashed];',
        "value0 -> call0;",
        "value1 -> call0;",
        'call1 [label="tanh", style=dashed];',
        'call0 -> call1 [label="float32[2]"];',
        'result0 [label="result 0", shape=ellipse, peripheries=2];',
        'call1 -> result0 [label="float32[2]"];',
        "}",
    ]
    assert y._value.data is None


def test_the_tape_shows_until_backward_releases_it():
    layer = nn.Linear(2, 2)
    loss = layer(tb.batched(np.ones((3, 2)))).sum().batch_mean()
    loss.item()
    dot = tb.graphviz(loss)
    assert "solid" in dot and "dashed" not in dot
    assert "linear [" in dot and "Parameter" in dot and "3 of float32[2]" in dot
    loss.backward()
    assert "call" not in tb.graphviz(loss)


def test_labels_are_escaped():
    def function(x):
        return tb.sin(x) * 17.25

    function.__name__ = 'a"b\\\n&'
    assert r'label="a\"b\\\n&amp; [sin, multiply]"' in tb.graphviz(tb.compile(function)(tb.ones(2)))


def test_a_long_chain_with_shared_values_is_drawn_once():
    x = tb.tensor(1.0)
    for _ in range(5000):
        x = x + x
    assert tb.graphviz(x, x).count('label="add"') == 5000


def test_only_tensors_can_be_drawn():
    with pytest.raises(TypeError, match="got a ndarray"):
        tb.graphviz(np.ones(2))
