"""However one rank goes wrong, the job ends and says why. The others would wait far longer than the tests do."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.ranks import attempt

from tabane import distributed
from tabane.runtime import launcher


def one_goes_wrong(how):
    world = distributed.init()
    if world.rank == 0:
        distributed.init(timeout=0.5 if how == "sleeps" else 600)
        if how == "leaves":
            world.receive((), np.float32, 1, name="activations").wait()
        world.all_reduce(np.zeros(3), name="loss").wait()
    elif how == "raises":
        raise KeyError("no such word")
    elif how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "sleeps":
        time.sleep(600)
    else:
        sys.exit(how == "exits")


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raises", ["rank 1 of 2: Traceback", "KeyError: 'no such word'"]),
        ("dies", ["rank 1 of 2"]),
        ("sleeps", ["all_reduce 'loss' of float64[3] by sum in the group 'world' timed out", "0.5 s for rank 1"]),
        ("exits", ["all_reduce 'loss'", "needs rank 1, whose program has ended"]),
        ("leaves", ["receive 'activations'", "needs rank 1, whose program has ended"]),
    ],
)
def test_the_job_ends_and_names_the_rank(how, words):
    done = attempt(2, one_goes_wrong, how, timeout=60)
    assert done.returncode and all(x in done.stderr for x in words), done.stderr
    assert "rank 0 of 2" not in done.stderr or how not in ("raises", "dies")


def test_many_copies_of_rank_0_are_refused():
    command = [sys.executable, "-c", "from tabane import distributed; distributed.init()"]
    done = subprocess.run(
        command, env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"}, capture_output=True, text=True, timeout=60
    )
    assert done.returncode and "started 4 processes (SLURM_STEP_NUM_TASKS)" in done.stderr
    assert "rank 0 of 1" in done.stderr


def test_one_process_needs_no_mpi():
    script = "import sys; from tabane import distributed; distributed.init(); assert 'mpi4py' not in sys.modules"
    batch_script = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | batch_script, check=True, timeout=60)


@pytest.mark.parametrize(
    ("variable", "value", "bound_to", "share"),
    [
        ("MPI_LOCALNRANKS", "4", 16, 4),
        ("MPI_LOCALNRANKS", "32", 16, 0.5),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "4", 8, 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 1, 1),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x30),1", 16, 8),
    ],
)
def test_the_ranks_of_a_node_share_its_cores(monkeypatch, variable, value, bound_to, share):
    monkeypatch.setattr(launcher, "_usable_cores", lambda process: 16 if process else bound_to)
    monkeypatch.setattr(launcher, "_cpu_quota", lambda: 64)
    monkeypatch.setenv(variable, value)
    assert launcher.core_share() == share
