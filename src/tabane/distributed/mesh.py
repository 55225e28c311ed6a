"""The ranks as a grid, with an axis for each kind of parallelism."""

from __future__ import annotations

import functools
import math

import numpy as np

from tabane.distributed.group import Group

AXES = ("dp", "pp", "cp", "tp")


class Mesh:
    """Data, pipeline, context and tensor axes. Ranks that are neighbours, and so share a node, differ in the last.

    Attributes:
        sizes, coordinates: by the axis's name. The coordinates are this rank's.
    """

    def __init__(self, world: Group, dp: int = 1, pp: int = 1, cp: int = 1, tp: int = 1) -> None:
        shape = dp, pp, cp, tp
        self.world, self.sizes = world, dict(zip(AXES, shape))
        if not all(isinstance(size, int) and size >= 1 for size in shape):
            raise ValueError(f"a mesh's sizes are integers of at least 1, got {self.sizes}.")
        if math.prod(shape) != world.size:
            raise ValueError(
                f"dp × pp × cp × tp = {' × '.join(map(str, shape))} = {math.prod(shape)}, and the number of ranks is "
                f"{world.size}; change the sizes, or start it with mpiexec -n {math.prod(shape)}."
            )
        self.coordinates = dict(zip(AXES, map(int, np.unravel_index(world.rank, shape))))

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{axis}={size}' for axis, size in self.sizes.items())})"

    def group(self, *axes: str) -> Group:
        """The ranks that differ from this one only along these axes, in the world's order.

        The first call for some axes is a collective of the whole world.
        """
        if unknown := [axis for axis in axes if axis not in AXES]:
            raise ValueError(f"a mesh has no axis {unknown[0]!r}; its axes are {', '.join(AXES)}.")
        long_axes = tuple(axis for axis in AXES if axis in axes and self.sizes[axis] > 1)
        return _group(self.world, tuple(self.sizes.values()), long_axes)


@functools.cache  # MPI has few communicators to give, so equal meshes share theirs
def _group(world: Group, shape: tuple[int, ...], axes: tuple[str, ...]) -> Group:
    size = math.prod(length for axis, length in zip(AXES, shape) if axis in axes)
    if size in (1, world.size):
        return world if size == world.size else Group("alone")
    first = [0 if axis in axes else place for axis, place in zip(AXES, np.unravel_index(world.rank, shape))]
    return world.split(int(np.ravel_multi_index(first, shape)), world.rank, "×".join(axes))
