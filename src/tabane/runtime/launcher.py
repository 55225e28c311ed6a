"""What `mpiexec` or `srun` has told this process through the environment. It needs no MPI."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

# In MPICH, Open MPI and Slurm. Slurm comes last, since an mpiexec in its allocation starts its own helpers by srun.
_RANKS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def announced_ranks() -> tuple[str, int] | None:
    """How many processes the launcher says that it has started, after the variable that says so."""
    names = list(_RANKS)
    if "SLURM_PROCID" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH":  # a batch script runs only once
        names.append("SLURM_NTASKS")
    if "LOCAL_RANK" in os.environ:  # torchrun
        names.append("WORLD_SIZE")
    return next(((name, int(os.environ[name])) for name in names if os.environ.get(name, "").isdecimal()), None)


def has_peers() -> bool:
    """Whether this process may be one of several."""
    announced = announced_ranks()
    return announced[1] > 1 if announced else "PMIX_RANK" in os.environ


def local_ranks() -> int:
    """How many ranks are on this node. Slurm gives a list such as "4(x2),3", and this is the largest."""
    for name in _LOCAL_RANKS:
        if counts := re.findall(r"(?:^|,)(\d+)", os.environ.get(name, "")):
            return max(1, *map(int, counts))
    return 1


def core_share() -> float:
    """This process's share of the node's cores. It is below 1 if ranks outnumber them."""
    own = node = _usable_cores(0)
    if (ranks := local_ranks()) > 1:
        with contextlib.suppress(OSError):  # a launcher that binds each rank to some cores keeps all for itself
            node = max(own, _usable_cores(os.getppid()))
    return min(own, min(node, _cpu_quota()) / ranks)


def _usable_cores(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quota() -> float:
    """A container's share of the processors. Threads beyond it would only wait for each other."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf
