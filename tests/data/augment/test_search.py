"""The label says whether a bar lies just above or just below the middle, so a vertical shift destroys it.

The training images are light on dark. Where validation images are dark on light, only Invert helps.
"""

import numpy as np
import pytest

import tabane as tb
from tabane import nn, optim
from tabane.data import augment as A
from tabane.data.augment.arguments import Sampling
from tabane.data.augment.search.relaxed import RelaxedPolicy

SPACE = A.SearchSpace(["TranslateY", "Invert", "Brightness"], sub_policies=1, steps=1)


def bars(seed, count=64):
    images, labels = np.random.default_rng(seed).integers(40, 70, (count, 1, 8, 8), np.uint8), np.arange(count) % 2
    images[np.arange(count), 0, 3 + labels] += 150
    return images, labels


def task_for(validation):
    return A.Task(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2)),
        bars(0),
        validation,
        epochs=40,
        batch_size=64,
        make_optimizer=lambda parameters: optim.Adam(parameters, lr=0.01),
    )


@pytest.fixture
def task():
    images, labels = bars(1)
    return task_for((255 - images, labels))


def check_that_it_inverts(policy, task):
    assert {step.operation for steps in policy.sub_policies for step in steps} == {"Invert"}
    train, validation = task.split()
    plain, augmented = (task.evaluate(task.fit(train, each), validation)[1] for each in (None, policy))
    assert plain < 0.6 and augmented > 0.9


def test_the_controller_learns_to_propose_what_helps():
    images, labels = bars(1)
    task, proposed = task_for((np.concat([images[:32], 255 - images[32:]]), labels)), []
    policy = A.search_by_reinforce(
        task, SPACE, updates=20, samples=6, keep=2, report=lambda policy, _: proposed.append(policy.sub_policies[0][0])
    )
    check_that_it_inverts(policy, task)
    inverts = [step.operation == "Invert" for step in proposed]
    assert len(policy.sub_policies) == 2
    assert np.mean(inverts[:18]) < 0.6 and np.mean(inverts[-18:]) > 0.8


def test_density_matching_finds_what_helps(task):
    policy = A.search_by_density(task, SPACE, folds=2, rounds=1, trials=50, keep=2)
    check_that_it_inverts(policy, task)
    assert len(policy.sub_policies) == 4


def test_density_matching_avoids_what_destroys_the_label_and_repeats_with_the_seed():
    def search():
        tb.seed(1)
        space = A.SearchSpace(["TranslateY", "AutoContrast"], sub_policies=1)
        return A.search_by_density(task_for(None), space, folds=1, rounds=1, trials=25, keep=1)

    assert (policy := search()) == search()
    assert [step.operation for step in policy.sub_policies[0]] == ["AutoContrast"] * 2


def test_the_gradient_search_finds_what_helps(task):
    check_that_it_inverts(A.search_by_gradient(task, SPACE, updates=150, lr=5e-3), task)


@pytest.mark.parametrize("magnitude", [0.3, 0.85])
def test_the_gradient_search_recovers_a_magnitude(magnitude):
    task = task_for(A.Policy([[("Brightness", 1, magnitude)]])(*bars(1, 256)))
    policy = A.search_by_gradient(task, A.SearchSpace(["Brightness"], 1, 1), updates=400, lr=5e-3)
    ((step,),) = policy.sub_policies
    assert step.magnitude == pytest.approx(magnitude, abs=0.1) and step.probability > 0.7


def test_every_decision_of_the_relaxed_policy_has_a_gradient():
    with tb.device("reference"):
        space = A.SearchSpace(sub_policies=2)
        policy = RelaxedPolicy(space, Sampling("bilinear", (0.0,)))
        tb.square(policy(tb.random.uniform((32, 3, 6, 6)))).sum().backward()
        weights, probabilities, magnitudes = (np.abs(p.grad.numpy()).min((0, 1)) for p in policy.parameters())
    assert (weights > 0).all() and (probabilities > 0).all() and np.isfinite(magnitudes).all()
    assert {name for name, x in zip(space.operations, magnitudes) if not x} == {"AutoContrast", "Equalize", "Invert"}


def test_half_of_each_class_is_held_out():
    task = A.Task(nn.Flatten, (np.arange(12, dtype=np.uint8).reshape(12, 1, 1, 1), [0] * 8 + [1] * 4))
    kept, held = task.split()
    assert sorted([*kept.images.ravel(), *held.images.ravel()]) == list(range(12))
    assert np.bincount(held.labels).tolist() == [4, 2]
    assert set(task.split()[1].images.ravel()) != set(held.images.ravel())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: A.SearchSpace(["Blur"]), "'Blur'"),
        (lambda: A.SearchSpace("Rotate"), "a list"),
        (lambda: A.SearchSpace(steps=0), "steps"),
        (lambda: A.Task(nn.Flatten(), bars(0)), "fresh model"),
        (lambda: A.Task(nn.Flatten, (bars(0)[0], [0, 1])), "integer labels"),
        (lambda: task_for((bars(0)[0][..., :4], bars(0)[1])), "one size"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises((ValueError, TypeError), match=words):
        mistake()


def test_an_example_left_over_does_not_trip_batch_norm():
    task = A.Task(lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64)), bars(0, 18), epochs=1, batch_size=4)
    with tb.device("reference"):
        train, _ = task.split()
        assert task.fit(train)[1].num_batches_tracked.item() == 2
    assert sum(len(batch.labels) for batch in train.batches(4)) == 9
