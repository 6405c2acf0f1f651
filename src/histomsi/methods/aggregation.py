"""From the probabilities of a patient's tiles to one score: the seven rules that IDaRS compares."""

from collections.abc import Callable
from typing import Literal

import numpy as np

Rule = Literal["mean", "vote", "top_ten", "maximum", "geometric_mean", "median", "above_median"]


def _above_median(scores: np.ndarray) -> np.ndarray:
    """With none above it, as when all are equal, it is the median."""
    median = np.median(scores, axis=0)
    return median + (scores - median).clip(min=0).sum(axis=0) / np.maximum((scores > median).sum(axis=0), 1)


# Each reduces the first axis.
RULES: dict[Rule, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda scores: scores.mean(axis=0),
    "vote": lambda scores: (scores > 0.5).mean(axis=0),
    "top_ten": lambda scores: np.sort(scores, axis=0)[-10:].mean(axis=0),
    "maximum": lambda scores: scores.max(axis=0),
    "geometric_mean": lambda scores: np.exp(np.log(scores.clip(min=1e-12)).mean(axis=0)),
    "median": lambda scores: np.median(scores, axis=0),
    "above_median": _above_median,
}
