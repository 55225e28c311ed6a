"""Times each optimizer's step beside PyTorch's fastest form of it, on a few large and on many small parameters."""

import argparse
import inspect
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SHAPES = {"4 of 1024x1024": [(1024, 1024)] * 4, "200 of 32x32": [(32, 32)] * 200}
MUON_SHAPES = {"4 of 256x1024": [(256, 1024)] * 4, "200 of 32x32": [(32, 32)] * 200}  # its work is cubic
OPTIMIZERS = {
    "SGD": ("SGD", {}),
    "SGD, momentum": ("SGD", {"momentum": 0.9}),
    "Adagrad": ("Adagrad", {}),
    "Adadelta": ("Adadelta", {}),
    "RMSprop": ("RMSprop", {}),
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {}),
    "Muon": ("Muon", {"lr": 0.02, "weight_decay": 0.1}),
}
TORCH_FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def steps_of(library: Any, name: str, settings: dict[str, Any], parameters: list[Any]) -> dict[str, Callable[[], Any]]:
    """A step function for each form that the library has of this optimizer."""
    cls = getattr(library.optim, name)
    taken = inspect.signature(cls).parameters.keys()
    forms = {form: options for form, options in TORCH_FORMS.items() if options.keys() <= taken} or {"plain": {}}
    steps = {form: cls(parameters, **settings, **options).step for form, options in forms.items()}
    if library.__name__ == "tabane" and name == "Muon":  # PyTorch's iteration is always in bfloat16
        return {"plain": library.autocast()(steps["plain"]), "float32": steps["plain"]}
    return steps


def milliseconds(step: Callable[[], Any], seconds: float) -> float:
    for _ in range(3):
        step()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure(library: Any, seconds: float) -> dict[str, dict[str, float]]:
    rng, found = np.random.default_rng(0), {}
    for label, (name, settings) in OPTIMIZERS.items():
        for sizes, shapes in (MUON_SHAPES if name == "Muon" else SHAPES).items():
            parameters = [library.nn.Parameter(library.tensor(rng.standard_normal(s, np.float32))) for s in shapes]
            for p, shape in zip(parameters, shapes):
                p.grad = library.tensor(rng.standard_normal(shape, np.float32))
            steps = steps_of(library, name, settings, parameters)
            found[f"{label:15}{sizes:16}"] = {form: milliseconds(step, seconds) for form, step in steps.items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--seconds", type=float, default=0.15, help="each time is the median over this long")
    parser.add_argument("--rounds", type=int, default=5, help="the two sides take turns so many times")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        __import__(f"{args.child}.optim")
        print(json.dumps(measure(sys.modules[args.child], args.seconds)))
        return

    def run(python: str, library: str) -> Any:
        return json.loads(
            subprocess.check_output([python, __file__, f"--child={library}", f"--seconds={args.seconds}"])
        )

    rounds = [(run(args.peers_python, "torch"), run(sys.executable, "tabane")) for _ in range(args.rounds)]
    theirs, ours = (
        {
            case: {form: statistics.median(run[case][form] for run in runs) for form in forms}
            for case, forms in runs[0].items()
        }
        for runs in zip(*rounds)
    )
    print(f"{'optimizer':15}{'parameters':16}{'Tabane ms':>10}{'PyTorch ms':>12}  {'its form':9}{'speed-up':>8}")
    for case, times in ours.items():
        form, fastest = min(theirs[case].items(), key=lambda item: item[1])
        note = f"  under autocast; {times['float32']:.3f} ms in float32" if "float32" in times else ""
        print(f"{case}{times['plain']:10.3f}{fastest:12.3f}  {form:9}{fastest / times['plain']:7.2f}x{note}")


if __name__ == "__main__":
    main()
