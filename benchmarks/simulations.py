"""Measures the learned stopping rule and the surrogate on unseen diffusion problems. Times are CPU times."""

import argparse
import os
import time

# Before NumPy loads. Idle threads spin, which would count as the solver's CPU time.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["TABANE_NUM_THREADS"] = "1"

import diffusion
import numpy as np
from scipy.sparse.linalg import cg

from tabane.adaptive import StoppingRule, Surrogate, with_residuals

ERRORS = (1e-1, 1e-2, 1e-3, 1e-4)
FAMILIES = {"rough": diffusion.rough, "smooth": diffusion.smooth}
TIMED = 500  # of the test problems


def timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def distance(x, truth):
    return np.linalg.norm(x - truth) / np.linalg.norm(truth)


def problems(family, seed, count, jacobi):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        k, f = FAMILIES[family](rng)
        A, b, M = diffusion.system(k, f)
        yield A, b, M if jacobi else None, diffusion.solve_directly(k, f)


def trace(A, b, M, truth):
    """The relative error and residual after each iteration, well past where any fixed tolerance would stop."""
    rows, size = [], np.linalg.norm(b)

    def measure(x, residual):
        rows.append((distance(x, truth), np.linalg.norm(residual) / size))

    with_residuals(cg)(A, b, M=M, rtol=min(ERRORS) / 100, callback=measure)
    return np.array(rows).T


def loosest_tolerance(traces, error, failures):
    """The loosest `rtol` that fails no more often, chosen with hindsight on these very problems, and its iterations."""
    early = [residuals[errors > error].min(initial=1) for errors, residuals in traces]
    rtol = np.sort(early)[failures]
    return rtol, np.mean([np.argmax(residuals < rtol) + 1 for _, residuals in traces])


def try_rule(rule, solver, A, b, M, truth, error):
    with rule.watch(error) as watch:
        x, _ = solver(A, b, M=M, rtol=1e-12, callback=watch)
    left = watch.solution is None
    return watch.iterations, distance(x if left else watch.solution, truth) > error, left


def stopping(arguments):
    solver, jacobi = cg if arguments.iterates_only else with_residuals(cg), not arguments.no_jacobi
    rule, family = StoppingRule(tightest=min(ERRORS)), arguments.test_family or arguments.family
    samples = problems(arguments.family, arguments.seed, arguments.samples, jacobi)
    histories, recording = timed(list, (rule.record(solver, A, b, M=M, solution=u) for A, b, M, u in samples))
    _, fitting = timed(rule.fit, histories)
    print(f"Stopping rule: {len(histories)} {arguments.family} solves in {recording:.0f} s, fitted in {fitting:.1f} s")
    traces, results = [], []
    for problem in problems(family, arguments.seed + 1, arguments.tests, jacobi):
        traces.append(trace(*problem))
        results.append([try_rule(rule, solver, *problem, error) for error in ERRORS])
    kept = list(problems(family, arguments.seed + 1, min(TIMED, arguments.tests), jacobi))
    print(f"\n{len(traces)} unseen {family} problems:\n")
    print("| Error | Met | Left to CG | Iterations | Fixed `rtol` | Its iterations | Saved | Oracle | Time saved |")
    print("|---" * 9 + "|")
    for error, (iterations, failed, left) in zip(ERRORS, np.transpose(results, (1, 2, 0))):
        rtol, fixed = loosest_tolerance(traces, error, failed.sum())
        oracle = np.mean([np.argmax(errors <= error) + 1 for errors, _ in traces])
        times = [
            (timed(rule.solve, solver, A, b, M=M, error=error)[1], timed(cg, A, b, M=M, rtol=rtol)[1])
            for A, b, M, _ in kept
        ]
        ours, theirs = np.sum(times, axis=0)
        print(
            f"| {error:g} | {1 - failed.mean():.2%} | {left.mean():.1%} | {iterations.mean():.1f} | {rtol:.1e} "
            f"| {fixed:.1f} | {1 - iterations.mean() / fixed:.1%} | {1 - oracle / fixed:.1%} "
            f"| {1 - ours / theirs:.1%} |"
        )


def simulate(amplitudes, side):
    """The fastest of `compare_solvers` that solves the problem on its own grid."""
    return diffusion.probed(diffusion.solve_directly(*diffusion.smooth_fields(amplitudes, side), np.float32), side)


def simulate_exactly(amplitudes, side):
    return diffusion.probed(diffusion.solve_directly(*diffusion.smooth_fields(amplitudes, side)), side)


def simulate_by_cg(amplitudes, side):
    A, b, M = diffusion.system(*diffusion.smooth_fields(amplitudes, side))
    return diffusion.probed(cg(A, b, M=M, rtol=0.15)[0], side)  # about the loosest that is within 2%


def compare_solvers(calls):
    truths = [simulate_exactly(*call) for call in calls]
    solvers = {
        "banded Cholesky, float64": simulate_exactly,
        "banded Cholesky, float32": simulate,
        "CG with Jacobi, rtol 0.15": simulate_by_cg,
        "banded Cholesky, float32, always on the coarsest grid": lambda x, _: simulate(x, diffusion.SIDES[0]),
    }
    for name, solver in solvers.items():
        outputs, times = zip(*(timed(solver, *call) for call in calls))
        within = np.mean([distance(*pair) <= 0.02 for pair in zip(outputs, truths)])
        print(f"  {name}: {np.mean(times) * 1e6:.0f} µs, {within:.1%} within 2%")


def try_surrogate(name, surrogate, calls):
    """Prints a row, and returns the simulator's mean time. Each set of calls meets the same trained state."""
    state, rows = surrogate.state_dict(), []
    for call in calls:
        before = surrogate.answered
        rows.append((*timed(surrogate, *call), surrogate.answered > before))
    surrogate.load_state_dict(state)
    answers, ours, answered = map(np.array, zip(*rows))
    truths, theirs = map(np.array, zip(*(timed(simulate, *call) for call in calls)))
    figures = " |" * 4
    if errors := [distance(*pair) for pair in zip(answers[answered], truths[answered])]:
        spread = " / ".join(f"{each:.2%}" for each in np.quantile(errors, [0.5, 0.99, 1]))
        speed = theirs[answered].mean() / ours[answered].mean()
        figures = (
            f" {np.mean(np.less(errors, 0.02)):.2%} | {spread} | {ours[answered].mean() * 1e6:.0f} µs | {speed:.1f}× |"
        )
    print(f"| {name} | {len(calls)} | {answered.mean():.1%} |{figures} {theirs.sum() / ours.sum():.1f}× |")
    return theirs.mean()


def surrogate(arguments):
    rng = np.random.default_rng(arguments.seed)

    def draw(count, scale=1, side=None):
        calls = (diffusion.smooth_parameters(rng) for _ in range(count))
        return [(scale * amplitudes, side or own) for amplitudes, own in calls]

    print("\nSolvers for the smooth problems:")
    compare_solvers(draw(300))
    model, spent, training = Surrogate(simulate), [], 0.0
    for call in draw(arguments.calls):
        spent.append(timed(model, *call)[1])
        if model.decisions[-1].action == "trained":
            training += spent[-1]
            print(f"  {model.decisions[-1]} ({spent[-1]:.1f} s)")
    print(f"\nSurrogate, after {len(spent)} calls, of which it answered {model.answered}:\n")
    print("| Inputs | Calls | Answered | Within 2% | Median / 99% / worst error | An answer | Faster | All calls |")
    print("|---" * 8 + "|")
    solving = try_surrogate("as before", model, draw(3000))
    for scale in (1.5, 3):
        try_surrogate(f"amplitudes × {scale}", model, draw(500, scale))
    try_surrogate("a grid of 160", model, draw(50, side=160))
    behind = np.flatnonzero(np.cumsum(spent) > solving * np.arange(1, len(spent) + 1))
    even = f"breaks even at call {behind[-1] + 2}" if behind[-1] + 1 < len(spent) else "has not broken even"
    print(f"\nThose first calls took {sum(spent):.0f} s, {training:.0f} s of it training,", end=" ")
    print(f"against the simulator's {solving * len(spent):.0f} s: it {even}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["stopping", "surrogate"])
    parser.add_argument("--family", choices=FAMILIES, default="rough", help="what the stopping rule learns from")
    parser.add_argument("--test-family", choices=FAMILIES, help="what it is tested on, if that differs")
    parser.add_argument("--iterates-only", action="store_true", help="SciPy's plain callback, without residuals")
    parser.add_argument("--no-jacobi", action="store_true", help="no preconditioner")
    parser.add_argument("--samples", type=int, default=3000, help="solves to train and calibrate on")
    parser.add_argument("--tests", type=int, default=2000)
    parser.add_argument("--calls", type=int, default=50_000, help="made of the surrogate before it is tested")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for part in (stopping, surrogate):
        if arguments.only in (None, part.__name__):
            part(arguments)
