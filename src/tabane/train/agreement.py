"""Making one rank's error every rank's, so that they leave a run at the same point."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tabane.distributed import Group

_SHARED = (FloatingPointError, OSError, ValueError)


@contextlib.contextmanager
def together(world: Group, name: str) -> Iterator[None]:
    """Collective. If the block fails on any rank, it does on all. The block itself must not communicate."""
    try:
        yield
    except _SHARED as error:
        world.gather_objects([[isinstance(error, kind) for kind in _SHARED].index(True), str(error)], name=name)
        raise
    for rank, failure in enumerate(world.gather_objects(None, name=name)):
        if failure:
            raise _SHARED[failure[0]](f"on rank {rank}, {failure[1]}")
