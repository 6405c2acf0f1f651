"""ROC and precision-recall curves, the areas under them, and DeLong's variance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, ndtr, stdtrit

from histomsi.stats.intervals import TAIL, UNDEFINED, Estimate, Z, clopper_pearson, mean_share

# Chosen by simulation: plain DeLong intervals cover far less than 95% with few positives and a high AUROC.
UNSEEN_PATIENT = 0.125


@dataclass(frozen=True)
class Curve:
    """How many of each class score at or above each distinct score, from the highest down."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray

    @classmethod
    def of(cls, labels: ArrayLike, scores: ArrayLike) -> "Curve":
        positives, negatives = split_scores(labels, scores)
        thresholds = np.unique(np.concatenate([positives, negatives]))[::-1]
        reached = (len(group) - np.searchsorted(np.sort(group), thresholds) for group in (positives, negatives))
        return cls(thresholds, *reached)

    @property
    def sensitivity(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def false_positive_rate(self) -> np.ndarray:
        return self.false_positives / self.false_positives[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives)


class Comparison(NamedTuple):
    difference: Estimate
    p: float


def split_scores(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the positives and of the negatives. A patient who lacks a label or a score is in neither."""
    classes, values = np.asarray(labels, dtype=float), np.asarray(scores, dtype=float)
    scored = ~np.isnan(values)
    return values[scored & (classes == 1)], values[scored & (classes == 0)]


def auroc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The chance that a positive outscores a negative, with ties as half. NaN without both classes."""
    positives, negatives = split_scores(labels, scores)
    return float(_share_below(positives, negatives).mean()) if len(positives) and len(negatives) else math.nan


def delong_variance(labels: ArrayLike, scores: ArrayLike) -> float:
    return _variance(*_placements(labels, scores))


def auroc_interval(labels: ArrayLike, scores: ArrayLike) -> Estimate:
    """DeLong's interval on the logit scale. It needs two patients of each class.

    A small sample often lacks the few badly ranked patients who decide a high AUROC, so each bound is worked
    out with a fraction of one such patient added to each class. That fades as the cohort grows.
    """
    value = auroc(labels, scores)
    placements = _placements(labels, scores)
    sizes = np.array([len(placed) for placed in placements])
    if sizes.min() < 2:
        return Estimate(value)
    padded = sizes + UNSEEN_PATIENT
    squares = sizes * [placed.var() for placed in placements]

    def bound(extreme: float, z: float) -> float:
        if value == extreme:
            return extreme
        centre = extreme + (value - extreme) * (sizes / padded).prod()
        variance = ((squares + UNSEEN_PATIENT * (extreme - centre) ** 2) / (padded * (padded - 1))).sum()
        return float(expit(logit(centre) + z * math.sqrt(variance) / (centre * (1 - centre))))

    # Near 0 and 1 the logit scale overshoots. An AUROC varies no more than a share of the smaller class would.
    widest = clopper_pearson(value * sizes.min(), sizes.min())
    return Estimate(value, max(bound(0.0, -Z), widest.low), min(bound(1.0, Z), widest.high))


def mean_auroc(aurocs: Sequence[Estimate], *, independent: bool = True) -> Estimate:
    """The mean over folds or runs. It is less skewed than they are, so the interval's short side is lengthened."""
    mean = mean_share(aurocs, independent=independent)
    if not independent or math.isnan(mean.low):
        return mean
    margin = (mean.high - mean.low) / 2
    return Estimate(
        mean.value, *np.clip([min(mean.low, mean.value - margin), max(mean.high, mean.value + margin)], 0, 1).tolist()
    )


def compare_aurocs(labels: ArrayLike, scores: ArrayLike, others: ArrayLike) -> Comparison:
    """The AUROC of `scores` less that of `others` on the patients who have both, and DeLong's two-sided p.

    The interval joins the two AUROCs' own intervals through their correlation (the MOVER method), which
    holds its coverage near an AUROC of 1, where the difference is skewed.
    """
    pair = np.array([scores, others], dtype=float)
    pair[:, np.isnan(pair).any(axis=0)] = np.nan
    first, second = (auroc_interval(labels, row) for row in pair)
    difference = first.value - second.value
    placements = [_placements(labels, row) for row in pair]
    gaps = [mine - theirs for mine, theirs in zip(*placements, strict=True)]
    variance = _variance(*gaps)
    if math.isnan(variance):
        return Comparison(Estimate(difference), math.nan)
    own = [delong_variance(labels, row) for row in pair]
    correlation = (sum(own) - variance) / (2 * math.sqrt(math.prod(own))) if all(own) else 0.0

    # The correlation is itself estimated, mostly from the smaller class.
    widening = float(stdtrit(2 * min(map(len, gaps)), 1 - TAIL)) / Z

    def margin(one: float, other: float) -> float:
        return widening * math.sqrt(max(one**2 + other**2 - 2 * correlation * one * other, 0.0))

    low = difference - margin(first.value - first.low, second.high - second.value)
    high = difference + margin(first.high - first.value, second.value - second.low)
    if variance > 1e-20:
        p = float(2 * ndtr(-abs(difference) / math.sqrt(variance)))
    else:
        p = 1.0 if difference == 0 else math.nan
    return Comparison(Estimate(difference, max(low, -1.0), min(high, 1.0)), p)


def average_precision(labels: ArrayLike, scores: ArrayLike) -> Estimate:
    """The mean precision over the positives, at the cohort's own prevalence, with a binomial interval on them."""
    positives, negatives = split_scores(labels, scores)
    if not (len(positives) and len(negatives)):
        return UNDEFINED
    curve = Curve.of(labels, scores)
    value = min(np.diff(curve.true_positives, prepend=0) @ curve.precision / len(positives), 1.0)
    # Where positives are common, the few negatives add as much noise again.
    trials = len(positives) / (1 + len(positives) / (len(positives) + len(negatives)))
    return clopper_pearson(value * trials, trials)


def _share_below(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    ordered = np.sort(reference)
    below = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return below / (2 * max(len(ordered), 1))


def _placements(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For each positive, then each negative, the share of the other class that it is ranked rightly against."""
    positives, negatives = split_scores(labels, scores)
    return _share_below(positives, negatives), 1 - _share_below(negatives, positives)


def _variance(*placements: np.ndarray) -> float:
    if min(map(len, placements)) < 2:
        return math.nan
    return float(sum(placed.var(ddof=1) / len(placed) for placed in placements))
