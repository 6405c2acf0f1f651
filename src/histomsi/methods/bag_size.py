"""Keeping the number of a patient's tiles out of their expected score, and in its interval.

A maximum, a vote or an attention layer can give more tiles a higher score whatever they show. In many cohorts the
number of tiles follows the label, so that would pass for skill.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

FEWEST_PATIENTS = 3
PRIOR_TILES = 4

# Given bags as (patient, rows of their tiles), each one's score for each target.
BagScores = Callable[[list[tuple[int, np.ndarray]]], np.ndarray]


@dataclass(frozen=True)
class SizeEffect:
    """For bags of 1, 2, 4 ... tiles, by target."""

    drift: np.ndarray  # how much higher they score than their tiles would alone
    variance: np.ndarray  # between two such bags of one patient

    @classmethod
    def measure(cls, score: BagScores, sizes: Sequence[int], labels: np.ndarray, targets: int, bags: int = 256) -> Self:
        """Compare unseen patients' bags with their own halves, which take alternate tiles. Only the size differs.

        More tiles may rightly show more in a positive patient, so negatives are used at any size that they reach.
        Each size takes so many `bags`.
        """
        rng = np.random.default_rng(0)
        drift, variances, half = [np.zeros(targets)], [], 1
        while len(enough := np.flatnonzero(np.array(sizes) >= 2 * half)) >= FEWEST_PATIENTS:
            negatives = enough[labels[enough] == 0]
            patients = np.resize(rng.permutation(negatives if len(negatives) >= FEWEST_PATIENTS else enough), bags)
            wholes = [(p, np.sort(rng.choice(sizes[p], 2 * half, replace=False))) for p in patients.tolist()]
            first, second = (score([(p, rows[start::2]) for p, rows in wholes]) for start in (0, 1))
            drift.append(drift[-1] + (score(wholes) - (first + second) / 2).mean(axis=0))
            variances.append(np.square(first - second).mean(axis=0) / 2)
            half *= 2
        return cls(np.array(drift), np.array([*variances, variances[-1] / 2 if variances else np.zeros(targets)]))

    def drift_at(self, size: int) -> np.ndarray:
        return _at(self.drift, size)

    def variance_at(self, size: int, seen_at_once: float = np.inf) -> np.ndarray:
        """Past the sizes that were measured, or that a network sees at once, it falls as a mean's would."""
        measured = min(size, seen_at_once, 2 ** (len(self.variance) - 1))
        return _at(self.variance, measured) * measured / size


def variance_of_mean(scores: np.ndarray, usual_variance: np.ndarray) -> np.ndarray:
    """The variance that is usual between a patient's tiles steadies the estimate from a small bag."""
    count = len(scores)
    return (count * scores.var(axis=0) + PRIOR_TILES * usual_variance) / (count - 1 + PRIOR_TILES) / count


def _at(table: np.ndarray, size: float) -> np.ndarray:
    return np.array([np.interp(np.log2(size), np.arange(len(table)), column) for column in table.T])
