import logging

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.sparse.linalg import LinearOperator, cg, gmres

import tabane as tb
from tabane.adaptive import StoppingRule, with_residuals
from tabane.adaptive.simulation.calibrated import failures_allowed

SETTINGS = {"reliability": 0.9, "tightest": 1e-4}
CG = with_residuals(cg)


def problems(seed, count, size=(150, 300)):
    """Diagonal systems, whose solutions need no solver. The residual understates their errors by varying amounts."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        spectrum = np.linspace(10 ** rng.uniform(-3, -2), 1, rng.integers(*size))
        solution = rng.normal(size=len(spectrum)) * spectrum ** rng.uniform(-1, 0)
        yield sparse.diags_array(spectrum), spectrum * solution, solution


def error_of(x, solution):
    return np.linalg.norm(x - solution) / np.linalg.norm(solution)


def fitted(solver):
    rule = StoppingRule(**SETTINGS)
    return rule.fit(rule.record(solver, A, b) for A, b, _ in problems(0, 300))


@pytest.fixture(scope="module")
def rule():
    return fitted(CG)


@pytest.fixture(scope="module")
def plain_rule():
    return fitted(cg)


@pytest.fixture
def problem():
    return next(problems(2, 1))


@pytest.mark.parametrize("reliability", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("cases", [1, 28, 29, 298, 299, 1000, 20_000])
def test_the_failures_allowed_are_those_of_the_binomial_test(cases, reliability):
    allowed = failures_allowed(cases, reliability)
    assert (
        stats.binom.cdf(allowed, cases, 1 - reliability) <= 0.05 < stats.binom.cdf(allowed + 1, cases, 1 - reliability)
    )


@pytest.mark.parametrize("error", [3e-2, 1e-4])
@pytest.mark.parametrize("residuals", [True, False])
def test_it_stops_unseen_solves_reliably_and_soon(rule, plain_rule, residuals, error):
    rule, solver = (rule, CG) if residuals else (plain_rule, cg)
    met, used, needed = [], 0, 0
    for A, b, solution in problems(1, 150):
        with rule.watch(error) as watch:
            solver(A, b, rtol=1e-12, callback=watch)
        errors = []
        cg(A, b, rtol=1e-9, callback=lambda x: errors.append(error_of(x, solution)))  # noqa: B023
        assert error_of(watch.solution, solution) == pytest.approx(errors[watch.iterations - 1])
        met.append(errors[watch.iterations - 1] <= error)
        used, needed = used + watch.iterations, needed + np.argmax(np.less_equal(errors, error)) + 1
    assert np.mean(met) >= 0.9
    assert used < (1.3 if residuals else 1.4) * needed


def test_a_loop_of_ones_own_stops_where_scipy_does(rule, problem):
    A, b, _ = problem
    watch, x, r, p = rule.watch(1e-3), np.zeros_like(b), b, b
    while True:
        q, before = A @ p, r @ r
        alpha = before / (p @ q)
        x, r = x + alpha * p, r - alpha * q
        if watch.reached(x, np.linalg.norm(r)):
            break
        p = r + (r @ r) / before * p
    theirs, info = rule.solve(CG, A, b, error=1e-3)
    assert info == 0 and watch.reached(x)
    np.testing.assert_allclose(x, theirs, rtol=1e-7)


def test_units_do_not_matter(rule, problem):
    A, b, _ = problem
    scaled, _ = rule.solve(CG, A * 2.0**-20, b * 2.0**30, error=1e-2)
    np.testing.assert_allclose(scaled * 2.0**-50, rule.solve(CG, A, b, error=1e-2)[0])


def test_residuals_are_the_true_ones_and_cost_no_product(problem):
    A, b, _ = problem
    products, gaps = [], []
    counted = LinearOperator(A.shape, lambda v: products.append(1) or A @ v, dtype=float)
    M = sparse.diags_array(A.diagonal() ** -0.5)
    x, _ = CG(counted, b, M=M, callback=lambda x, r: gaps.append(np.abs(b - A @ x - r).max()))
    assert len(products) == len(gaps) > 5 and max(gaps) < 1e-10
    np.testing.assert_array_equal(x, cg(A, b, M=M)[0])


def test_each_solve_logs_its_decision(rule, problem, caplog):
    before = rule.steps_done
    with caplog.at_level(logging.INFO, "tabane.adaptive"):
        rule.solve(CG, *problem[:2], error=0.01)
    assert rule.steps_done == before + 1
    assert caplog.messages == [str(rule.decisions[-1])]
    assert "stopped, because the bound on its error has fallen below 0.01" in caplog.text


def test_too_tight_an_error_is_left_to_the_solver(rule, problem):
    A, b, solution = problem
    with pytest.warns(UserWarning, match="tighter than any"):
        x, info = rule.solve(CG, A, b, error=1e-8)
    assert info == 0 and error_of(x, solution) < 1e-8
    assert rule.decisions[-1].action == "left to the solver"


def test_an_unfamiliar_history_is_left_to_the_solver(rule):
    A, b, solution = next(problems(3, 1, size=(5000, 6000)))
    x, _ = rule.solve(CG, A, b, error=0.01)
    assert error_of(x, solution) < 1e-8
    assert "unlike those that were learned" in rule.decisions[-1].reason


@pytest.mark.parametrize("value", [np.nan, 0.0, 1.0])
def test_a_broken_or_stalled_solver_is_never_called_converged(rule, value):
    watch = rule.watch(0.01)
    assert not any(watch.reached(np.full(200, value), 1.0) for _ in range(100))
    assert rule.decisions[-1].action == "left to the solver"


def test_the_solvers_own_ending_comes_through(rule, problem):
    A, b, _ = problem
    assert rule.solve(CG, A, b, error=1e-4, maxiter=10)[1] == 10
    assert "ended before" in rule.decisions[-1].reason
    assert not rule.solve(CG, A, 0 * b, error=1e-4)[0].any()
    with pytest.raises(ZeroDivisionError), rule.watch(0.1):
        _ = 1 / 0


def test_it_saves_and_loads(rule, tmp_path):
    tb.save(tmp_path / "rule", rule.state_dict())
    state, loaded = tb.load(tmp_path / "rule"), StoppingRule(**SETTINGS)
    loaded.load_state_dict(state)
    assert loaded.decisions == rule.decisions
    for A, b, _ in problems(4, 10):
        np.testing.assert_array_equal(loaded.solve(CG, A, b, error=0.01)[0], rule.solve(CG, A, b, error=0.01)[0])
    with pytest.raises(ValueError, match="was calibrated for"):
        StoppingRule().load_state_dict(state)
    with pytest.raises(tb.FormatError, match="format 2"):
        loaded.load_state_dict(state | {"format": 2})


def test_misuse_is_explained(rule, problem):
    A, b, solution = problem
    for call, kind, words in [
        (lambda: StoppingRule(reliability=99), ValueError, "reliability must lie"),
        (lambda: rule.watch(0), ValueError, "error must lie"),
        (lambda: StoppingRule().watch(0.1), RuntimeError, "call fit"),
        (lambda: StoppingRule().fit([rule.record(cg, A, b)]), ValueError, "takes 897 solves"),
        (lambda: rule.fit([rule.record(cg, A, b), rule.record(CG, A, b)] * 50), ValueError, "only some"),
        (lambda: StoppingRule(0.9).fit([rule.record(cg, A, b)] * 90), ValueError, "record them with this rule"),
        (lambda: rule.fit([rule.record(cg, np.eye(len(b)), b)] * 90), ValueError, "nothing to save"),
        (lambda: rule.record(cg, A, b, maxiter=3), ValueError, "did not converge"),
        (lambda: rule.record(cg, A, b, solution=2 * solution), ValueError, "check the solution"),
        (lambda: rule.solve(cg, A, b, error=0.1), ValueError, "learned with residuals"),
        (lambda: cg(A, b, callback=rule.watch(0.1)), RuntimeError, "with rule.watch"),
        (lambda: rule.solve(gmres, A, b, error=0.1, callback_type="pr_norm"), TypeError, "callback_type='x'"),
    ]:
        with pytest.raises(kind, match=words):
            call()
