"""Running a function or a command on real MPI ranks, under a timeout."""

import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))

_RANK = """
import json, runpy, sys
from pathlib import Path
from tabane import distributed

file, name, arguments, folder = sys.argv[1:]
world = distributed.init()
result = runpy.run_path(file)[name](*json.loads(arguments))
Path(folder, f"{world.rank}.json").write_text(json.dumps(result, default=lambda x: x.tolist()))
"""


def start(ranks, *arguments, env=None, cwd=None):
    """Starts `python ARGUMENTS` on so many ranks, of one thread each. Pass the process to `finish`."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "TABANE_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | settings | (env or {}),
        cwd=cwd,
    )


def finish(process, timeout=120):
    """Gives a CompletedProcess. A job that outlasts the timeout is ended, and fails the test."""
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()  # its proxy then kills the ranks
        out, err = process.communicate(timeout=30)
        raise AssertionError(f"the ranks were still running after {timeout} s\n{out}\n{err}") from None
    except BaseException:
        process.kill()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def launch(ranks, *arguments, timeout=120, **options):
    """Runs `python ARGUMENTS`, such as a script's path, or "-m", "tabane", "train". It may fail."""
    return finish(start(ranks, *arguments, **options), timeout)


def attempt(ranks, function, *arguments, **options):
    """As `on_ranks`, but gives the CompletedProcess, with `results` if it succeeded."""
    with tempfile.TemporaryDirectory() as folder:
        call = inspect.getfile(function), function.__name__, json.dumps(arguments, default=os.fspath)
        done = launch(ranks, "-c", _RANK, *call, folder, **options)
        if not done.returncode:
            done.results = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
    return done


def on_ranks(ranks, function, *arguments, **options):
    """Each rank's result of a top-level function, which may assert. Each rank runs the function's file afresh.

    Arguments and results travel as JSON: paths become strings, and arrays and tensors in results become lists.
    `distributed.init()` has been called, and gives the world. The options are `timeout`, `env` and `cwd`.
    """
    done = attempt(ranks, function, *arguments, **options)
    assert not done.returncode, f"the ranks failed with status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.results
