import numpy as np
from support.programs import run, traced

from tabane import ir
from tabane.compiler.kernels import Whole
from tabane.compiler.lowering import lower
from tabane.ir import effects
from tabane.runtime.device import Convention


def test_a_weight_is_fetched_during_the_product_before_its_own():
    def action(x):
        return lambda: 2 * x

    def layers(x, *weights):
        for w in weights:
            x = x @ effects.finish(effects.begin(w, action=action), type=w.type)
        return x

    arrays = list(np.random.default_rng(0).normal(size=(4, 5, 5)).astype(np.float32))
    program = traced(layers, *arrays)
    kernels = lower(program, Convention(0, frozenset())).kernels
    order = [x.node.primitive.name[0] if isinstance(x, Whole) else ir.matmul.name[0] for x in kernels]
    assert "".join(order) == "bbfmbfmfm"
    np.testing.assert_allclose(run(program, arrays, "cpu")[0], 8 * np.linalg.multi_dot(arrays), 1e-4, 1e-4)
