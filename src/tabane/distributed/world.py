"""Joining the job that a launcher has started."""

from __future__ import annotations

import math

import numpy as np

from tabane.distributed.channel import Channel
from tabane.distributed.ending import Ending
from tabane.distributed.engine import CommunicationError
from tabane.distributed.group import Group
from tabane.runtime.launcher import announced_ranks, has_peers
from tabane.tensors.random_stream import get_state, set_state

TIMEOUT = 600.0

_world: Group | None = None
_ending: Ending | None = None


def init(timeout: float | None = None) -> Group:
    """The group of all the ranks. Without a launcher that is this process alone, and MPI is not needed.

    The first call gives every rank the random state of rank 0, so that all draw the same initial weights. From then
    on, an uncaught exception on any rank ends them all.

    Args:
        timeout: the seconds that an operation waits for the other ranks, 600 at first. Any call may change it.
    """
    global _world
    if timeout is not None and not 0 < timeout <= math.inf:
        raise ValueError(f"init needs a positive timeout in seconds, got {timeout}.")
    if _world is None:
        _world = _join(timeout or TIMEOUT) if has_peers() else Group("world")
        set_state(_world.gather_objects(get_state(), name="init")[0])
    if timeout and _ending:
        _ending.engine.timeout = timeout
    return _world


def abort(message: str, status: int = 1) -> None:
    """Prints why this rank has failed, and ends every rank. It does nothing in a process that has joined no others."""
    if _ending:
        _ending.abort(message, status)


def _join(timeout: float) -> Group:
    global _ending
    try:
        from mpi4py import MPI
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("many ranks need mpi4py; run: pip install 'tabane[mpi]'", name=error.name) from None

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    if (announced := announced_ranks()) and announced[1] != size:
        raise CommunicationError(
            f"the launcher has started {announced[1]} processes ({announced[0]}), but MPI makes this one rank {rank} "
            f"of {size}, so each would train alone and write the same files. Use the mpiexec of the MPI that mpi4py "
            f"loads ({MPI.get_vendor()[0]}), or give srun an --mpi= that it supports."
        )
    if size == 1:
        return Group("world")
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise CommunicationError("this MPI allows calls from only one thread; use one with MPI_THREAD_SERIALIZED.")
    communicator = MPI.COMM_WORLD.Dup()  # the program's own messages cannot be mistaken for these
    _ending = Ending(MPI.COMM_WORLD.Dup(), timeout)
    neighbours = communicator.Split_type(MPI.COMM_TYPE_SHARED)
    node = np.array(min(neighbours.group.Translate_ranks(None, communicator.group)))
    neighbours.Free()
    communicator.Allgather(node, nodes := np.empty(size, node.dtype))
    return Group("world", rank, Channel(_ending.engine, communicator, "world", range(size), nodes.tolist()))
