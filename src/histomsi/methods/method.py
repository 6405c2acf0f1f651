"""What every method offers, so that validation, calibration, the model file and reports are written once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Evidence:
    """What the images say of each patient, before calibration."""

    value: np.ndarray
    variance: np.ndarray  # from the choice of training patients and of tiles


class Scorer(Protocol):
    def score_tiles(self, features: np.ndarray) -> np.ndarray: ...

    def score_bag(self, features: np.ndarray) -> tuple[float, float]:
        """A patient's evidence and its variance."""

    def arrays(self) -> dict[str, np.ndarray]: ...


class Method(Protocol):
    """A way to learn from the bags of one cohort."""

    def fit(self, patients: np.ndarray, labels: np.ndarray, splits: Sequence[np.ndarray]) -> tuple[Scorer, np.ndarray]:
        """Learn from these patients alone, given as indices of bags.

        Each of `splits` puts them in folds, on which any choice is made. Also returns each patient's
        evidence as judged without them, from which the calibration and threshold come.
        """
