"""Whole programs, as primitiv's users write them."""

import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import tabane as tb
from tabane.primitiv import Model, Parameter, functions as F, initializers, optimizers

ROOT = Path(__file__).parents[2]
WORDS, WIDTH = 5, 4
SENTENCES = [[0, 1, 2, 3], [4, 4, 0, 1]]


def test_the_xor_example():
    outputs = runpy.run_path(str(ROOT / "examples/xor_primitiv.py"))["outputs"]
    np.testing.assert_allclose(outputs.to_list(), [-1, 1, 1, -1], atol=0.01)


def test_the_code_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/primitiv.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


class LanguageModel(Model):
    def __init__(self):
        self.table, self.cell, self.bias, self.out = (Parameter() for _ in range(4))

    def init(self):
        self.table.init([WIDTH, WORDS], initializers.Normal(0, 1))
        self.cell.init([2 * WIDTH, 2 * WIDTH], initializers.XavierUniform())
        self.bias.init([2 * WIDTH], initializers.Constant(0.5))
        self.out.init([WORDS, WIDTH], initializers.XavierNormal())
        return self

    def loss(self, sentences):
        table, cell, bias, out = map(F.parameter, (self.table, self.cell, self.bias, self.out))
        columns, h, losses = [list(ids) for ids in zip(*sentences)], F.zeros([WIDTH]), []
        for words, following in itertools.pairwise(columns):
            u = cell @ F.concat([F.pick(table, words, 1), h], 0) + bias
            gate = F.sigmoid(F.slice(u, 0, 0, WIDTH))
            h = gate * h + (1 - gate) * F.tanh(F.slice(u, 0, WIDTH, 2 * WIDTH))
            losses.append(F.softmax_cross_entropy(out @ h, following, 0))
        return F.batch.mean(F.sum(losses))


def numpy_loss(table, cell, bias, out):
    total = 0
    for sentence in SENTENCES:
        h = np.zeros(WIDTH)
        for word, following in itertools.pairwise(sentence):
            u = cell @ np.concatenate([table[:, word], h]) + bias
            gate = 1 / (1 + np.exp(-u[:WIDTH]))
            h = gate * h + (1 - gate) * np.tanh(u[WIDTH:])
            total += np.log(np.exp(out @ h).sum()) - (out @ h)[following]
    return total / len(SENTENCES)


@pytest.mark.parametrize("batched", [True, False])
def test_a_language_models_loss_and_gradients(batched):
    model = LanguageModel().init()
    params = {name: param for (name,), param in model.get_all_parameters().items()}
    arrays = {name: param.value.to_ndarrays()[0].astype(float) for name, param in params.items()}
    loss = model.loss(SENTENCES) if batched else F.mean([model.loss([sentence]) for sentence in SENTENCES])
    assert loss.to_float() == pytest.approx(numpy_loss(**arrays), rel=1e-5)
    loss.backward()
    for name, array in arrays.items():
        slopes = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            step = np.zeros_like(array)
            step[index] = 1e-6
            above, below = (numpy_loss(**arrays | {name: array + sign * step}) for sign in (1, -1))
            slopes[index] = (above - below) / 2e-6
        np.testing.assert_allclose(params[name].gradient.to_ndarrays()[0], slopes, rtol=1e-3, atol=1e-5)


def train(graph, model, optimizer, steps):
    optimizer.add(model)
    losses = []
    for _ in range(steps):
        graph.clear()
        loss = model.loss(SENTENCES)
        losses.append(loss.to_float())
        optimizer.reset_gradients()
        loss.backward()
        optimizer.update()
    return losses


def test_a_resumed_run_continues_exactly(graph, tmp_path):
    model, optimizer = LanguageModel().init(), optimizers.Adam(0.05)
    optimizer.set_weight_decay(1e-4)
    optimizer.set_gradient_clipping(1)
    start = train(graph, model, optimizer, 5)
    model.save(tmp_path / "model")
    optimizer.save(tmp_path / "optimizer")
    with tb.profile() as profile:
        rest = train(graph, model, optimizer, 20)
    assert rest[-1] < start[0] / 4 and profile.compilations == 0

    model, optimizer = LanguageModel(), optimizers.Adam()
    model.load(tmp_path / "model")
    optimizer.load(tmp_path / "optimizer")
    assert train(graph, model, optimizer, 20) == rest
