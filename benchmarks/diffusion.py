"""Two families of diffusion problems, -div(k grad u) = f on the unit square with u = 0 on its edge.

Both use cell-centred finite volumes on a grid of 32 to 96 cells a side.
"""

import functools

import numpy as np
from scipy import fft, linalg, sparse

SIDES = (32, 96)
MODES = 5
PROBES = 32

_waves = np.add.outer(np.arange(MODES) ** 2, np.arange(MODES) ** 2)
_SPECTRUM = np.where(_waves > 0, 1 / (1 + _waves), 0)
_mean_square = np.where(np.arange(MODES) > 0, 0.5, 1)
_SPECTRUM /= np.sqrt(_mean_square @ _SPECTRUM**2 @ _mean_square)


def centres(side: int) -> np.ndarray:
    return (np.arange(side) + 0.5) / side


def random_side(rng: np.random.Generator) -> int:
    return int(rng.integers(*SIDES, endpoint=True))


def smooth_parameters(rng: np.random.Generator) -> tuple[np.ndarray, int]:
    return rng.normal(size=MODES**2 - 1), random_side(rng)


def smooth_fields(amplitudes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """log k is a sum of 24 cosine modes, with variance 1 for normal amplitudes. f is 1."""
    cosines = np.cos(np.pi * np.outer(centres(side), np.arange(MODES)))
    weights = np.append(0, amplitudes).reshape(MODES, MODES) * _SPECTRUM
    return np.exp(cosines @ weights @ cosines.T), np.ones((side, side))


def smooth(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return smooth_fields(*smooth_parameters(rng))


def rough(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """log k and f are Matérn fields with correlation lengths of 0.01 to 0.3. log k deviates by 0.5 to 2."""
    side = random_side(rng)
    waves = np.pi**2 * np.add.outer(np.arange(side) ** 2, np.arange(side) ** 2)

    def field() -> np.ndarray:
        length = np.exp(rng.uniform(np.log(0.01), np.log(0.3)))
        values = fft.idctn(rng.normal(size=(side, side)) / (1 + length**2 * waves), norm="ortho")
        return values / np.sqrt(np.mean(values**2))

    return np.exp(rng.uniform(0.5, 2) * field()), field()


def stencil(k: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrix's diagonal, and each cell's entries for the next cell in its row and in its column."""
    resistance = np.zeros(np.add(k.shape, 2))  # none beyond the edge, which is half a cell away
    resistance[1:-1, 1:-1] = 1 / k
    across = 2 * k.size / (resistance[1:-1, 1:] + resistance[1:-1, :-1])
    down = 2 * k.size / (resistance[1:, 1:-1] + resistance[:-1, 1:-1])
    diagonal = across[:, 1:] + across[:, :-1] + down[1:] + down[:-1]
    across[:, -1] = down[-1] = 0
    return diagonal.ravel(), -across[:, 1:].ravel(), -down[1:].ravel()


def system(k: np.ndarray, f: np.ndarray) -> tuple[sparse.sparray, np.ndarray, sparse.sparray]:
    """A, b and Jacobi's preconditioner."""
    diagonal, across, down = stencil(k)
    side = len(k)
    bands = [diagonal, across[:-1], across[:-1], down[:-side], down[:-side]]
    return sparse.diags_array(bands, offsets=[0, 1, -1, side, -side]), f.ravel(), sparse.diags_array(1 / diagonal)


def solve_directly(k: np.ndarray, f: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    """By LAPACK's banded Cholesky factorization."""
    bands = np.zeros((len(k) + 1, k.size), dtype, order="F")
    bands[0], bands[1], bands[-1] = stencil(k)
    return linalg.solveh_banded(bands, f.ravel().astype(dtype), overwrite_ab=True, lower=True, check_finite=False)


@functools.cache
def _interpolation(side: int) -> np.ndarray:
    return np.array([np.interp(centres(PROBES), centres(side), cell) for cell in np.eye(side)])


def probed(solution: np.ndarray, side: int) -> np.ndarray:
    """The solution at 32 × 32 fixed points, whatever the grid."""
    return _interpolation(side).T @ solution.reshape(side, side) @ _interpolation(side)
