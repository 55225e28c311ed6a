import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.compiler.memory import plan_memory
from tabane.nn import functional as F

LABELS = np.array([[0, 511, -100], [512, 1599, 1024]])  # on both sides of the chunks' edges


def formula(logits, labels, reduction="mean", label_smoothing=0.0, z_loss=0.0, ignore_index=-100):
    log_total, counted = np.log(np.exp(logits).sum(-1)), labels != ignore_index
    of_label = np.take_along_axis(logits, (labels * counted)[..., None], -1)[..., 0]
    losses = log_total - (1 - label_smoothing) * of_label + z_loss * log_total**2
    losses = (losses - (label_smoothing and label_smoothing * logits.mean(-1))) * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


@pytest.mark.parametrize(
    "settings", [{}, {"reduction": "none", "label_smoothing": 0.2}, {"reduction": "sum", "z_loss": 0.1}], ids=" ".join
)
def test_value_and_gradients(check, settings):
    check(
        lambda x, w, b: F.linear_cross_entropy(x, w, LABELS, b, **settings),
        lambda x, w, b: formula(x @ w.T + b, LABELS, **settings),
        *(normal(2, 3, 2), normal(1600, 2), normal(1600)),
    )


@pytest.mark.parametrize("classes", [1, 7, 1023, 1024, 9001])
def test_any_number_of_classes(device, classes):
    x, w, labels = normal(5, 3), normal(classes, 3), np.linspace(0, classes - 1, 5).astype(int)
    settings = {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.01}
    close(F.linear_cross_entropy(x, w, labels, **settings), formula(x @ w.T, labels, **settings))


def test_cross_entropy_has_the_same_z_loss(check):
    labels, weight = np.array([2, 1, 0]), np.array([1.0, 2.0, 4.0, 1.0])
    for loss, target in [
        (nn.CrossEntropyLoss(z_loss=0.1), labels),
        (nn.CrossEntropyLoss(z_loss=0.1), np.eye(4)[labels]),
    ]:
        check(
            lambda x, loss=loss, target=target: loss(x, target), lambda x: formula(x, labels, z_loss=0.1), normal(3, 4)
        )
    expected = np.average(formula(normal(3, 4), labels, "none", z_loss=0.1), weights=weight[labels])
    close(F.cross_entropy(normal(3, 4), labels, weight, z_loss=0.1), expected)


@pytest.mark.parametrize("reads_first", [False, True])
def test_no_plan_has_room_for_all_the_logits(monkeypatch, reads_first):
    planned = []

    def noting(*arguments):
        plan = plan_memory(*arguments)
        planned.append(plan.arena + sum(plan.fresh))
        return plan

    monkeypatch.setattr("tabane.devices.cpu.launch_list.plan_memory", noting)
    with tb.device("cpu"):
        x, w = nn.Parameter(normal(256, 8)), nn.Parameter(normal(8192, 8))
        loss = F.linear_cross_entropy(x, w, np.arange(256), label_smoothing=0.1)
    if reads_first:
        loss.item()
    loss.backward()
    tb.eval(loss, x.grad, w.grad)
    assert max(planned) < 256 * 8192 * 4 / 4


def test_ignored_labels():
    x, w = nn.Parameter(normal(2, 3)), normal(1100, 3)
    close(F.linear_cross_entropy(x, w, [5, 9], ignore_index=5), formula(x.numpy()[1] @ w.T, np.array(9)))
    loss = F.linear_cross_entropy(x, w, [-100, -100], label_smoothing=0.1, z_loss=0.1)
    loss.backward()
    assert loss.item() == 0
    assert not x.grad.numpy().any()


def test_large_logits_and_a_chunk_that_is_ruled_out(device):
    x, w, bias = nn.Parameter(normal(2, 3)), normal(1100, 3), np.where(np.arange(1100) < 600, -np.inf, 0)
    loss = F.linear_cross_entropy(x, w, [600, 1099], bias + 200)
    loss.backward()
    close(loss, formula(x.numpy() @ w.T + bias, np.array([600, 1099])))
    assert np.isfinite(x.grad.numpy()).all()


def test_one_example_and_a_hidden_batch():
    x, w, labels = normal(3, 2), normal(1600, 2), LABELS[1]
    expected = formula(x @ w.T, labels, "none")
    close(F.linear_cross_entropy(x[1], w, 1599), expected[1])
    close(F.linear_cross_entropy(tb.batched(x), w, tb.batched(labels)), expected)


def test_sixteen_bit_operands_give_a_float32_loss():
    x, w = (tb.tensor(each, tb.bfloat16) for each in (normal(2, 3, 2), normal(1600, 2)))
    loss = F.linear_cross_entropy(x, w, LABELS)
    assert loss.dtype == tb.float32
    close(loss, F.cross_entropy(F.linear(x, w), LABELS, axis=-1))


def test_examples_of_different_lengths_run_together(device):
    examples = [(normal(n, 4), np.arange(n) * 90) for n in (3, 5, 7, 9, 11, 12)]
    fused, plain = nn.Parameter(normal(1100, 4)), nn.Parameter(normal(1100, 4))
    with tb.profile() as profile:
        losses = tb.stack([F.linear_cross_entropy(x, fused, labels) for x, labels in examples])
        losses.sum().backward()
        close(losses, [formula(x @ plain.numpy().T, labels) for x, labels in examples])
    assert profile.unbatched == []
    sum(F.cross_entropy(F.linear(x, plain), labels) for x, labels in examples).backward()
    close(fused.grad, plain.grad)


@pytest.mark.parametrize("label", [1100, -1])
def test_a_label_out_of_range_raises(device, label):
    x, w, labels = normal(2, 3), normal(1100, 3), np.array([0, label])
    for given in (labels, tb.tensor(labels) + 0):
        with pytest.raises(IndexError, match=str(label)):
            F.linear_cross_entropy(x, w, given).item()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": np.zeros(2)}, tb.DTypeError, "linear_cross_entropy needs integer class indices"),
        ({"target": [0, 1, 2]}, tb.ShapeError, r"class indices of shape \(2,\)"),
        ({"weight": normal(3, 5)}, tb.ShapeError, r"linear_cross_entropy .* got \(2, 3\) and \(3, 5\)"),
        ({"weight": normal(3)}, tb.ShapeError, r"weight \(classes, in\)"),
        ({"bias": normal(4)}, tb.ShapeError, r"bias of shape \(5,\)"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing"),
        ({"z_loss": -1.0}, ValueError, "z_loss"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        F.linear_cross_entropy(**{"input": normal(2, 3), "weight": normal(5, 3), "target": [0, 1]} | arguments)
