"""Distance correlation, which is zero only for independent variables."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist, squareform

FEWEST_ROWS = 4


class PermutationTest(NamedTuple):
    value: float
    p: float


def squared_distance_correlation(x: ArrayLike, y: ArrayLike) -> float:
    """The bias-corrected estimate, so it may be a little below 0. NaN if either is constant or has under 4 rows.

    Both have a row per patient. Give categories one-hot.
    """
    return float(np.vdot(_centred_distances(x), _centred_distances(y)))


def distance_correlation_test(x: ArrayLike, y: ArrayLike, permutations: int = 999, seed: int = 0) -> PermutationTest:
    """The squared distance correlation, and how often shuffling the rows of `y` gives as much."""
    first, second = _centred_distances(x), _centred_distances(y)
    observed = float(np.vdot(first, second))
    if math.isnan(observed):
        return PermutationTest(math.nan, math.nan)
    random = np.random.default_rng(seed)
    orders = (random.permutation(len(second)) for _ in range(permutations))
    shuffled = np.array([np.vdot(first, second[order].take(order, axis=1)) for order in orders])
    as_large = np.count_nonzero(shuffled >= observed - 1e-12)
    return PermutationTest(observed, (1 + int(as_large)) / (1 + permutations))


def _centred_distances(values: ArrayLike) -> np.ndarray:
    """U-centred Euclidean distances with unit norm, so that a dot product of two is their correlation."""
    points = np.asarray(values, dtype=float)
    count = len(points)
    if count < FEWEST_ROWS:
        return np.full((count or 1, count or 1), np.nan)
    distances = squareform(pdist(points.reshape(count, -1)))
    sums = distances.sum(axis=0)
    centred = distances - (sums + sums[:, None]) / (count - 2) + sums.sum() / ((count - 1) * (count - 2))
    np.fill_diagonal(centred, 0)
    norm = np.linalg.norm(centred)
    # Equal distances, as with one category per row, leave only rounding error.
    return centred / norm if norm > 1e-9 * np.linalg.norm(distances) else np.full_like(centred, np.nan)
