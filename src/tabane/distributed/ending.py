"""How a job ends: all ranks together, or at once when one fails. Left to itself, MPI would hang the others."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import sys
import time
import traceback
from types import TracebackType
from typing import TYPE_CHECKING

from tabane.distributed.channel import shared_routes
from tabane.distributed.engine import Engine

if TYPE_CHECKING:
    from mpi4py import MPI

_HEAD_START = 1  # seconds that rank 0 gets, so that an error of every rank is told once
_FORWARDING = 0.2  # seconds for the launcher to pass the message on
_NAP = 5e-3


class Ending:
    def __init__(self, communicator: MPI.Intracomm, timeout: float) -> None:
        self.engine = Engine(timeout, self._finished_ranks)
        self._communicator, self._rank, self._size = communicator, communicator.rank, communicator.size
        self._finished: dict[int, float] = {}
        self._process = os.getpid()
        self._witness = _start_witness(f"rank {self._rank} of {self._size}: its process was killed, or has crashed.")
        sys.excepthook = self._on_exception
        atexit.register(self._finish)

    def abort(self, message: str, status: int) -> None:
        time.sleep(_HEAD_START if self._rank else 0)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"rank {self._rank} of {self._size}: {message.rstrip()}\n")
            sys.stderr.flush()
        self._witness.kill()
        time.sleep(_FORWARDING)
        self._communicator.Abort(status)

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self._process:
            return sys.__excepthook__(kind, error, trace)
        self.abort("".join(traceback.format_exception(kind, error, trace)), 1)

    def _finished_ranks(self) -> dict[int, float]:
        from mpi4py import MPI

        while notice := self._communicator.Improbe(status=(status := MPI.Status())):
            notice.Recv(bytearray())
            self._finished[status.source] = time.monotonic()
        return self._finished

    def _finish(self) -> None:
        """Tells the others, so that none waits for this rank in vain, and sleeps until they have finished too."""
        if os.getpid() != self._process:
            return
        try:
            self.engine.drive(self.engine.is_idle)
            if self.engine.failure:
                raise self.engine.failure
            with self.engine.polling:
                notices = [self._communicator.Isend(b"", rank) for rank in range(self._size)]
                while len(self._finished_ranks()) < self._size or not all(notice.Test() for notice in notices):
                    time.sleep(_NAP)
                for route in shared_routes:
                    route.close()
            with self._witness:
                self._witness.kill()
        except BaseException as error:
            self.abort("".join(traceback.format_exception_only(error)), 1)


def _start_witness(message: str) -> subprocess.Popen[bytes]:
    """A shell that prints the message if this process dies, since MPICH's launcher gives only its process id.

    It also holds the socket to that launcher, which would otherwise kill it first. Its pause keeps it quiet when the
    launcher is killing the whole job.
    """
    socket = os.environ.get("PMI_FD", "")
    command = ["/bin/sh", "-c", 'read line; sleep 1; echo "$0" >&2', message]
    return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[int(socket)] if socket.isdecimal() else [])
