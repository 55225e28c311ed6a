"""What the compiler saves: launches, memory and compilations. Each result is also checked against NumPy."""

import numpy as np
import pytest
from support.programs import run, traced

import tabane as tb
from tabane import ir, nn, optim
from tabane.compiler.lowering import lower
from tabane.compiler.memory import plan_memory
from tabane.nn import functional as F
from tabane.runtime.device import Convention

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def planned(function, *arrays, donated=()):
    program, convention = traced(function, *arrays), Convention(0, frozenset(donated))
    for found, expected in zip(run(program, arrays, "cpu", bool(donated)), run(program, arrays)):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4)
    return plan_memory(lower(program, convention), convention, lambda kernel: False)


def test_a_product_with_its_bias_and_activation_is_one_kernel():
    plan = planned(lambda x, w, b: ir.tanh(x @ w.mT + b), normal(3, 7, 20), normal(33, 20), normal(33))
    assert (len(plan.kernels), plan.arena) == (1, 0)


def test_a_whole_normalization_is_one_kernel():
    def norm(x, gain):
        centred = x - ir.reduce_sum(x, axes=(2,)) / 50
        return centred / ir.sqrt(ir.reduce_sum(centred * centred, axes=(2,)) / 50) * gain

    plan = planned(norm, normal(3, 7, 50), normal(50))
    assert (len(plan.kernels), plan.arena) == (1, 0)


def test_heads_are_split_and_merged_without_a_copy():
    def attend(qkv):
        parts = (ir.slice(qkv, axis=2, start=at, count=12, step=1) for at in (0, 12, 24))
        heads = (ir.transpose(part.reshape(2, 5, 3, 4), axes=(0, 2, 1, 3)) for part in parts)
        out = ir.attention(*heads, scale=0.5, dropout=0.0, given=()).results[0]
        return ir.transpose(out, axes=(0, 2, 1, 3)).reshape(2, 5, 12)

    assert len(planned(attend, normal(2, 5, 36)).kernels) == 1


def test_parts_are_computed_in_their_place_in_a_concatenation():
    plan = planned(lambda x, a, b: ir.concat(x @ a, x @ b, axis=1), normal(5, 6), normal(6, 7), normal(6, 9))
    assert (len(plan.kernels), plan.arena) == (2, 0)


def test_a_long_chain_of_products_reuses_two_buffers():
    def chain(x, w):
        for _ in range(20):
            x = ir.tanh(x @ w * 0.1)
        return x

    x = normal(64, 32)
    assert planned(chain, x, normal(32, 32)).arena == 2 * x.nbytes


def test_an_update_overwrites_only_what_is_donated():
    def step(p, m, g):
        m = 0.9 * m + g
        return p - 0.1 * m, m

    arrays = normal(40, 9), normal(40, 9), normal(40, 9)
    assert len(planned(step, *arrays).fresh) == 2
    assert len(planned(step, *arrays, donated=[0]).fresh) == 1
    assert len(planned(step, *arrays, donated=[0, 1]).fresh) == 0


def test_an_input_that_is_read_out_of_order_is_not_overwritten():
    assert len(planned(lambda x: x + x.mT, normal(20, 20), donated=[0]).fresh) == 1


def test_a_large_transposed_operand_is_copied_by_blocks_first():
    plan = planned(lambda x: x + x.mT, normal(40, 40), donated=[0])
    assert ([type(kernel).__name__ for kernel in plan.kernels], plan.fresh) == (["Transposition", "Loop"], [])


def test_a_scatter_into_a_donated_table_does_not_copy_it():
    def update(table, rows, values):
        return ir.scatter(table, values, rows, mode="add")

    plan = planned(update, normal(100, 8), np.array([3, 99, 3]), normal(3, 8), donated=[0])
    assert (len(plan.kernels), plan.fresh) == (1, [])


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(11, 24), nn.Embedding(400, 24)
        self.norm, self.qkv, self.out = nn.LayerNorm(24), nn.Linear(24, 72), nn.Linear(24, 11)

    def forward(self, ids):
        x = self.embed(ids) + self.position(tb.arange(ids.shape[1]))
        heads = (part.reshape(*ids.shape, 2, 12).swapaxes(1, 2) for part in tb.split(self.qkv(self.norm(x)), 3, -1))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).swapaxes(1, 2).reshape(x.shape)
        return self.out(F.dropout(F.gelu(x + mixed), 0.1))


@pytest.mark.parametrize("make_optimizer", [optim.SGD, optim.AdamW])
def test_new_batch_sizes_lengths_and_learning_rates_compile_nothing(make_optimizer):
    with tb.device("cpu"):
        model = Tiny()
        optimizer = make_optimizer(model.parameters(), lr=0.01)

        def step(batch, length):
            ids = rng.integers(11, size=(batch, length))
            loss = F.cross_entropy(model(ids), ids, axis=-1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.param_groups[0]["lr"] = 0.01 / length
            optimizer.step()
            assert np.isfinite(loss.item())

        for _ in range(3):
            step(4, 9)
        with tb.profile() as p:
            for batch, length in [(2, 2), (3, 5), (7, 16), (13, 33), (8, 64), (70, 3), (24, 24), (11, 11), (33, 131)]:
                step(batch, length)
    assert (p.compilations, p.launches > 0) == (0, True)
