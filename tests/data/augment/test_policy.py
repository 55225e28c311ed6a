import json
from collections import Counter

import numpy as np
import pytest
from support.arrays import close, normal

import tabane as tb
from tabane.data import augment as A
from tabane.data.augment import augmix
from tabane.data.augment.arguments import Sampling
from tabane.data.augment.operations import OPERATIONS, SKIP, Operation, run_chosen

IMAGES = np.random.default_rng(0).integers(0, 256, (200, 3, 8, 8), np.uint8)


def flat(count, value):
    return np.full((count, 1, 2, 2), value, np.uint8)


def test_each_image_draws_a_sub_policy_and_takes_its_steps_in_order():
    policy = A.Policy([[("Posterize", 1, 1), ("Invert", 0.5)], [("Brightness", 0.8, 5 / 9)], []])
    shares = {value: count / 6000 for value, count in Counter(policy(flat(6000, 100)).numpy()[:, 0, 0, 0]).items()}
    assert shares == pytest.approx({96: 1 / 6, 159: 1 / 6, 50: 0.4 / 3, 150: 0.4 / 3, 100: 1.2 / 3}, abs=0.02)


def test_each_image_gets_its_own_operations_and_magnitudes():
    rng = np.random.default_rng(1)
    choices, magnitudes = rng.integers(SKIP, 2, (3, 200)), rng.random((3, 200))
    expected = IMAGES
    for chosen, magnitude in zip(choices[..., None, None, None], magnitudes[..., None, None, None]):
        is_inverted = (chosen == 0) | ((chosen == 1) & (expected >= 255 * (1 - magnitude)))
        expected = np.where(is_inverted, 255 - expected, expected)
    operations, sampling = [OPERATIONS["Invert"], OPERATIONS["Solarize"]], Sampling("nearest", (0.0,))
    assert np.array_equal(run_chosen("test", tb.tensor(IMAGES), operations, choices, magnitudes, sampling), expected)


def test_a_policy_runs_little_more_than_the_chosen_operations(monkeypatch):
    counts, run = [], Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda self, x, *rest: counts.append(len(x)) or run(self, x, *rest))
    policy = A.AutoAugment("cifar10")
    with tb.device("reference"):
        policy(IMAGES)
    expected = len(IMAGES) * np.mean([sum(step.probability for step in steps) for steps in policy.sub_policies])
    assert 0.9 * expected < sum(counts) < 1.4 * expected


def test_a_policy_compiles_nothing_after_warm_up():
    policy = A.AutoAugment()
    for _ in range(2):
        policy(IMAGES)
    with tb.profile() as profile:
        for count in (200, 200, 37, 5):
            policy(IMAGES[:count])
    assert profile.compilations == 0


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("imagenet", [("Posterize", 0.4, 8 / 9), ("Rotate", 0.6, 1)]),
        ("cifar10", [("Invert", 0.1, 0), ("Contrast", 0.2, 6 / 9)]),
        (A.AutoAugmentPolicy.SVHN, [("ShearX", 0.9, 4 / 9), ("Invert", 0.2, 0)]),
    ],
)
def test_the_published_policies(name, first):
    sub_policies = A.AutoAugment(name).sub_policies
    assert [len(steps) for steps in sub_policies] == [2] * 25
    assert list(sub_policies[0]) == first


def test_a_policy_survives_its_file(tmp_path):
    policy, path = A.AutoAugment("svhn", "bilinear", (1, 2, 3)), tmp_path / "方針.json"
    policy.save(path)
    assert A.Policy.load(path) == policy != A.AutoAugment("svhn")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert A.Policy.load(path) == policy == eval(repr(policy), {"Policy": A.Policy})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "format"),
        ({"colour": 1}, "colour"),
        ({"sub_policies": [[{"operation": "Blur", "probability": 1}]]}, "'Blur'"),
        ({"sub_policies": [[{"operation": "Rotate", "probability": 1, "magnitude": 9}]]}, "magnitude.*9"),
        ({"sub_policies": [[{"operation": "Invert", "probability": 1, "magnitude": 1}]]}, "no magnitude"),
        ({"sub_policies": []}, "at least one"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, words):
    path = tmp_path / "policy.json"
    A.AutoAugment().save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(tb.FormatError, match=f"policy.json.*{words}"):
        A.Policy.load(path)


def test_a_policy_refuses_what_it_cannot_do_whatever_it_draws():
    policy = A.Policy([[("Color", 0, 1)]])
    with pytest.raises(tb.ShapeError, match="1 or 3 channels"):
        policy(IMAGES[:, :2])
    with pytest.raises(tb.GradientError, match="detach"):
        policy(tb.tensor(IMAGES / 255, requires_grad=True))


@pytest.mark.parametrize(("depth", "inverted"), [(1, 1), (2, 0), (-1, 2 / 3)])
def test_augmix_blends_the_image_with_its_chains(monkeypatch, depth, inverted):
    monkeypatch.setattr(augmix, "_ALL", [OPERATIONS["Invert"]])
    found = A.AugMix(chain_depth=depth)(flat(4000, 0)).numpy() / 255
    assert found.mean() == pytest.approx(inverted / 2, abs=0.015)
    if depth == 1:  # the blend's share is uniform
        assert found.var() == pytest.approx(1 / 12, abs=0.005)


def test_augmix_changes_images_more_as_severity_rises():
    with tb.device("reference"):
        mild, severe = (np.abs(A.AugMix(n)(IMAGES / 255).numpy() - IMAGES / 255).mean() for n in (1, 10))
    assert 0 < 2 * mild < severe


def test_the_jensen_shannon_loss_is_the_entropy_that_mixing_adds():
    logits = normal(3, 5, 4) * 3
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    mixture = p.mean(0)
    close(A.jensen_shannon_loss(*logits), (p * np.log(p)).sum(-1).mean() - (mixture * np.log(mixture)).sum(-1).mean())
    close(A.jensen_shannon_loss(np.array([0, -np.inf, -np.inf]), np.array([-np.inf, 0, -np.inf])), np.log(2))
    with pytest.raises(tb.ShapeError, match="two or more"):
        A.jensen_shannon_loss(logits[0])
