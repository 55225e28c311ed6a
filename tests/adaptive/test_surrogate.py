import numpy as np
import pytest

import tabane as tb
from tabane.adaptive import Surrogate

TIMES = np.linspace(0, 1, 12).reshape(3, 4)


def decay(rates, amount):
    return (amount * np.exp(-rates[0] * TIMES) * (2 + np.sin(rates[1] * TIMES))).astype(np.float32)


def calls(seed, count):
    """The first rate lies in two bands, with a hole between them."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield np.array([rng.uniform(0, 0.3) + rng.choice([0, 2]), rng.uniform(1, 3)]), rng.uniform(1, 2)


def run(surrogate, inputs):
    """Each output, and the action taken."""
    results = []
    for each in inputs:
        output = surrogate(*each)
        results.append((output, next(d.action for d in reversed(surrogate.decisions) if d.subject == "call")))
    return results


@pytest.fixture(scope="module")
def state():
    surrogate = Surrogate(decay, reliability=0.95)
    run(surrogate, calls(0, 1200))
    return surrogate.state_dict()


@pytest.fixture
def surrogate(state):
    surrogate = Surrogate(decay, reliability=0.95)
    surrogate.load_state_dict(state)
    return surrogate


def test_it_answers_most_calls_within_the_tolerance_and_simulates_the_rest(surrogate):
    simulated, before, errors = [], surrogate.answered, []
    surrogate.simulator = lambda *inputs: simulated.append(1) or decay(*inputs)
    for inputs, (output, action) in zip(calls(1, 1000), run(surrogate, calls(1, 1000))):
        truth = decay(*inputs)
        assert (output.shape, output.dtype) == (truth.shape, truth.dtype)
        if action == "answered":
            errors.append(np.linalg.norm(output - truth) / np.linalg.norm(truth))
        else:
            np.testing.assert_array_equal(output, truth)
    assert len(errors) == surrogate.answered - before == 1000 - len(simulated) > 800
    assert np.mean(np.less(errors, 0.02)) >= 0.95
    assert len(surrogate.decisions) == 1000 and "audited" in {each.action for each in surrogate.decisions}


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ((np.array([0.1, 30.0]), 1.5), "unlike those"),
        ((np.array([1.15, 2.0]), 1.5), "unlike those"),  # in the hole
        ((np.array([0.1, np.nan]), 1.5), "not finite"),
        ((np.array([0.1, 2.0, 0.0]), 1.5), "differ in shape"),
    ],
)
def test_unfamiliar_inputs_go_to_the_simulator(surrogate, inputs, reason):
    np.testing.assert_array_equal(surrogate(*inputs), decay(*inputs))
    assert surrogate.decisions[-1].action == "simulated" and reason in surrogate.decisions[-1].reason


def test_what_cannot_be_learned_is_never_answered():
    surrogate = Surrogate(lambda x: 2 + np.sin(1e6 * x), reliability=0.9)
    run(surrogate, np.random.default_rng(0).uniform(size=(200, 1, 2)))
    assert surrogate.answered == 0 and "trained" in {each.action for each in surrogate.decisions}


def test_it_declines_near_a_jump_and_survives_failed_outputs():
    def stepped(x):
        return np.nan if x > 0.97 else 0.0 if x < -0.97 else 1.0 + (x > 0) + x / 4

    surrogate, rng = Surrogate(stepped, reliability=0.8), np.random.default_rng(0)
    run(surrogate, rng.uniform(-1, 1, (250, 1)))
    inputs = rng.uniform(-0.9, 0.9, (300, 1))
    results = zip(inputs[:, 0], run(surrogate, inputs))
    good = [abs(y / stepped(x) - 1) < 0.02 for x, (y, action) in results if action == "answered"]
    assert len(good) > 100 and np.mean(good) > 0.95


def test_audits_notice_a_changed_simulator_and_it_learns_again(surrogate):
    surrogate.simulator = lambda *inputs: 1.1 * decay(*inputs)
    surrogate.audit = 0.1
    actions = [action for _, action in run(surrogate, calls(2, 100))]
    assert "answered" not in actions[actions.index("audited") :]
    assert "discarded" in {each.action for each in surrogate.decisions}
    run(surrogate, calls(3, 500))
    results = zip(calls(4, 50), run(surrogate, calls(4, 50)))
    ratios = [np.mean(y / decay(*inputs)) for inputs, (y, action) in results if action == "answered"]
    assert np.median(ratios) == pytest.approx(1.1, rel=0.01)


def test_a_loaded_surrogate_goes_on_as_the_saved_one_does(surrogate, tmp_path):
    tb.save(tmp_path / "surrogate", surrogate.state_dict())
    loaded = Surrogate(decay, reliability=0.95, seed=5)
    loaded.load_state_dict(tb.load(tmp_path / "surrogate"))
    np.testing.assert_equal(run(loaded, calls(5, 200)), run(surrogate, calls(5, 200)))
    assert loaded.decisions == surrogate.decisions
    with pytest.raises(ValueError, match="was calibrated for"):
        Surrogate(decay, tolerance=0.001).load_state_dict(surrogate.state_dict())


def test_an_unused_surrogate_saves_and_loads(surrogate, tmp_path):
    tb.save(tmp_path / "empty", Surrogate(decay, reliability=0.95).state_dict())
    surrogate.load_state_dict(tb.load(tmp_path / "empty"))
    assert {action for _, action in run(surrogate, calls(6, 10))} == {"simulated"}


def test_it_neither_uses_nor_changes_the_callers_modes_and_random_streams():
    plain, enclosed = (Surrogate(decay, tolerance=0.2, reliability=0.8) for _ in range(2))
    expected = run(plain, calls(7, 200))
    streams = tb.random.get_state(), np.random.get_state()
    with tb.no_grad(), tb.autocast(), tb.default_dtype("float64"):
        np.testing.assert_equal(run(enclosed, calls(7, 200)), expected)
        assert tb.tensor(1.0).dtype == tb.float64
    assert enclosed.answered > 0
    np.testing.assert_equal((tb.random.get_state(), np.random.get_state()), streams)


def test_misuse_is_explained():
    for call, kind, words in [
        (lambda: Surrogate(decay, tolerance=2), ValueError, "tolerance must lie"),
        (lambda: Surrogate(decay, audit=0), ValueError, "audit must lie"),
        (lambda: Surrogate(decay, capacity=0), ValueError, "capacity"),
        (lambda: Surrogate(decay)("mesh.dat"), TypeError, "real arrays or numbers"),
        (lambda: Surrogate(lambda x: (x, x))(1.0), TypeError, "one float array, got tuple"),
        (lambda: Surrogate(lambda x: x * 1j)(1.0), TypeError, "got complex128"),
        (lambda: Surrogate(decay).learn(), RuntimeError, "299 held-out calls"),
    ]:
        with pytest.raises(kind, match=words):
            call()
