import numpy as np
import pytest
from support.arrays import close

import tabane as tb
from tabane import nn
from tabane.nn.utils import clip_grad_norm_, clip_grad_value_


def with_gradients(*gradients):
    parameters = [nn.Parameter(np.zeros(np.shape(g))) for g in gradients]
    for p, gradient in zip(parameters, gradients):
        p.grad = gradient
    return parameters


@pytest.mark.parametrize(("order", "norm"), [(2, 5), (1, 7), (3, 91 ** (1 / 3)), (np.inf, 4)])
def test_the_joint_norm_is_clipped(order, norm):
    a, b, _, unused = parameters = with_gradients(3.0, [0.0, -4.0], [], None)
    close(clip_grad_norm_([*parameters, a], 1, order), norm)
    close(a.grad, 3 / norm)
    close(b.grad, [0, -4 / norm])
    assert unused.grad is None


def test_small_and_absent_gradients_are_left_alone():
    (p,) = with_gradients([0.3, 0.4])
    before = p.grad.tolist()
    close(clip_grad_norm_(p, 1.0), 0.5)
    assert p.grad.tolist() == before
    assert clip_grad_norm_([], 1.0).item() == 0


def test_clipping_is_one_lazy_call_for_any_limit():
    parameters = with_gradients(3.0, [0.0, 4.0])
    clip_grad_norm_(parameters, 2.0)
    with tb.profile() as profile:
        clip_grad_norm_(parameters, 1.0)
    assert (profile.calls, profile.launches) == (1, 0)
    close(parameters[0].grad, 0.6)


def test_bad_norms_raise_and_change_nothing():
    parameters = with_gradients(3.0, np.inf)
    with pytest.raises(RuntimeError, match="norm is inf"):
        clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_(parameters, -1.0)
    assert parameters[0].grad.item() == 3


def test_values_are_clipped():
    (p,) = with_gradients([-3.0, 0.5, 3.0])
    clip_grad_value_([p], 1)
    assert p.grad.tolist() == [-1, 0.5, 1]
