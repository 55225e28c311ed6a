import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane import nn
from tabane.nn import functional as F

LABELS = np.array([0, 3, -100, 2, 2])
WEIGHT = np.array([0.5, 1.0, 2.0, 4.0])
REDUCTIONS = {"mean": np.mean, "sum": np.sum, "none": np.asarray}


def log_softmax(x, axis=-1):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def label_loss(log_p, weight, smoothing, reduction):
    weight = np.ones(4) if weight is None else weight
    losses = [
        0 if y < 0 else -(1 - smoothing) * weight[y] * row[y] - smoothing * np.mean(weight * row)
        for row, y in zip(log_p, LABELS)
    ]
    return np.sum(losses) / weight[LABELS[LABELS >= 0]].sum() if reduction == "mean" else REDUCTIONS[reduction](losses)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("weight", "smoothing"), [(None, 0.0), (None, 0.1), (WEIGHT, 0.0), (WEIGHT, 0.2)])
def test_cross_entropy_of_labels(check, weight, smoothing, reduction):
    loss = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
    check(lambda x: loss(x, LABELS), lambda x: label_loss(log_softmax(x), weight, smoothing, reduction), normal(5, 4))


def test_nll_loss(check):
    check(lambda x: nn.NLLLoss(WEIGHT)(x, LABELS), lambda x: label_loss(x, WEIGHT, 0, "mean"), normal(5, 4))


def test_cross_entropy_of_probabilities(check):
    check(
        nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.2, dim=1),
        lambda x, p: -((0.8 * p + 0.05) * WEIGHT[:, None] * log_softmax(x, 1)).sum(1).mean(),
        normal(2, 4, 3),
        np.exp(log_softmax(normal(2, 4, 3, seed=1), 1)),
    )


@pytest.mark.parametrize("axis", [1, -1])
def test_the_class_axis_is_the_one_named(axis):
    x, labels = normal(2, 3, 3), np.array([[0, 1, 1], [2, 0, 1]])
    expected = -np.take_along_axis(log_softmax(x, axis), np.expand_dims(labels, axis), axis).mean()
    close(F.cross_entropy(x, labels, axis=axis), expected)


def test_one_example_and_hidden_batches():
    x = normal(5, 4)
    expected = label_loss(log_softmax(x), None, 0, "none")
    close(F.cross_entropy(x[1], 3), expected[1])
    losses = F.cross_entropy(tb.batched(x), tb.batched(LABELS))
    assert (losses.shape, losses.batch_size) == ((), 5)
    close(losses, expected)
    close(F.mse_loss(tb.batched(x[0]), tb.batched(x[1])).batch_mean(), np.mean((x[0] - x[1]) ** 2))
    close(F.l1_loss(tb.batched(x), x[0]), abs(x - x[0]).mean(1))


def test_new_labels_are_not_traced_anew():
    x = tb.tensor(normal(5, 4))
    row = x[0]
    F.cross_entropy(x, [0, 0, 0, 0, 0]), F.cross_entropy(row, 0)
    with tb.profile() as profile:
        losses = F.cross_entropy(x, LABELS.tolist()), F.cross_entropy(row, 2)
    assert profile.calls == 2
    close(losses[0], label_loss(log_softmax(normal(5, 4)), None, 0, "mean"))
    close(losses[1], -log_softmax(normal(5, 4))[0, 2])


@pytest.mark.parametrize("target", [1, np.array([0.0, 1.0, 0.0])])
def test_masked_and_huge_logits(device, target):
    x = tb.tensor([-np.inf, 1e6, 1e6], requires_grad=True)
    loss = F.cross_entropy(x, target)
    loss.backward()
    close(loss, np.log(2))
    close(x.grad, [0, -0.5, 0.5])


def test_nothing_but_ignored_labels_gives_zero():
    x = tb.tensor(normal(2, 4), requires_grad=True)
    loss = F.cross_entropy(x, np.array([1, 1], np.uint8), ignore_index=1)
    loss.backward()
    assert loss.item() == 0
    assert not x.grad.numpy().any()


@pytest.mark.parametrize("label", [4, -1])
def test_labels_out_of_range_raise(device, label):
    x = tb.zeros((2, 4))
    for scores, target in [(x, np.array([0, label])), (x, [0, label]), (x[0], label)]:
        with pytest.raises(IndexError):
            F.cross_entropy(scores, target)
    computed = F.cross_entropy(x, tb.tensor([0, 1]) * label)
    with pytest.raises(IndexError):
        computed.item()


def test_sixteen_bit_inputs_give_float32_losses():
    x = tb.tensor(normal(5, 4) * 3, tb.bfloat16)
    loss = F.cross_entropy(x, LABELS)
    assert loss.dtype == tb.float32
    close(loss, label_loss(log_softmax(np.array(x.tolist())), None, 0, "mean"))
    assert F.mse_loss(tb.full(3, 1000.0, tb.float16), 0.0).item() == 1e6


PAIRWISE = [
    (nn.MSELoss, {}, lambda x, y: (x - y) ** 2),
    (nn.L1Loss, {}, lambda x, y: abs(x - y)),
    (nn.SmoothL1Loss, {"beta": 0.0}, lambda x, y: abs(x - y)),
    (nn.SmoothL1Loss, {"beta": 0.25}, lambda x, y: np.where(abs(x - y) < 0.25, 2 * (x - y) ** 2, abs(x - y) - 0.125)),
    (nn.HuberLoss, {"delta": 0.2}, lambda x, y: np.where(abs(x - y) < 0.2, (x - y) ** 2 / 2, abs(x - y) / 5 - 0.02)),
    (nn.BCELoss, {"weight": WEIGHT}, lambda x, y: -WEIGHT * (y * np.log(x) + (1 - y) * np.log(1 - x))),
    (
        nn.BCEWithLogitsLoss,
        {"weight": WEIGHT[::-1], "pos_weight": WEIGHT},
        lambda x, y: -WEIGHT[::-1] * (WEIGHT * y * np.log(sigmoid(x)) + (1 - y) * np.log(sigmoid(-x))),
    ),
    (nn.KLDivLoss, {}, lambda x, y: y * (np.log(y) - x)),
    (nn.KLDivLoss, {"log_target": True}, lambda x, y: np.exp(y) * (y - x)),
]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("cls", "settings", "formula"), PAIRWISE)
def test_pairwise_losses(check, cls, settings, formula, reduction):
    arrays = sigmoid(normal(3, 4)), sigmoid(normal(3, 4, seed=1))
    check(cls(reduction=reduction, **settings), lambda x, y: REDUCTIONS[reduction](formula(x, y)), *arrays)


def test_saturated_probabilities_stay_finite():
    close(F.binary_cross_entropy(tb.tensor([0.0, 0, 1, 1]), [0, 1, 0, 1], reduction="none"), [0, 100, 100, 0])
    x = tb.tensor([-200.0, -88, 200], requires_grad=True)
    F.binary_cross_entropy(tb.sigmoid(x), [1, 1, 0]).backward()
    assert np.isfinite(x.grad.numpy()).all()
    assert np.isnan(F.binary_cross_entropy(1.5, 1.0).item())
    logits = tb.tensor([-1e30, 1e30, np.inf, -np.inf])
    close(F.binary_cross_entropy_with_logits(logits, [1, 1, 1, 0], reduction="none"), [1e30, 0, 0, 0])


def test_kl_div_skips_impossible_classes():
    log_q, p = tb.tensor([-np.inf, np.log(0.25), np.log(0.75)]), tb.tensor([0, 0.5, 0.5])
    expected = 0.5 * np.log(2) + 0.5 * np.log(2 / 3)
    close(F.kl_div(log_q, p, reduction="batchmean"), expected)
    close(F.kl_div([log_q] * 2, [tb.log(p)] * 2, reduction="batchmean", log_target=True), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.cross_entropy(x[None], LABELS[None]), tb.ShapeError, "needs axis= above rank 2"),
        (lambda x: F.cross_entropy(x, LABELS[:4]), tb.ShapeError, r"shape \(5,\).* got \(4,\)"),
        (lambda x: F.cross_entropy(x, LABELS * 1.0), tb.ShapeError, "class indices must be integers"),
        (lambda x: F.cross_entropy(x, LABELS, WEIGHT[:3]), tb.ShapeError, "each of 4 classes"),
        (lambda x: F.cross_entropy(x, LABELS, label_smoothing=1.5), ValueError, "label_smoothing"),
        (lambda x: F.cross_entropy(x[0, 0], 0), tb.ShapeError, "axis of classes"),
        (lambda x: F.nll_loss(x, LABELS * 1.0), tb.DTypeError, "integer class indices"),
        (lambda x: F.mse_loss(x[:, :1], x[:, 0]), tb.ShapeError, r"\(5, 1\), got \(5,\)"),
        (lambda x: F.mse_loss(x, x, reduction="average"), ValueError, "'average'"),
        (lambda x: F.huber_loss(x, x, delta=0.0), ValueError, "delta"),
        (lambda x: F.smooth_l1_loss(x, x, beta=-1.0), ValueError, "beta"),
        (lambda x: F.binary_cross_entropy(x, x, np.ones((2, 5, 4))), tb.ShapeError, "broadcasts to"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tb.ones((5, 4)))
