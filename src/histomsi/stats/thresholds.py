"""Choosing a threshold. A patient is called positive when `score >= threshold`."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

from histomsi.stats.intervals import TAIL, UNDEFINED, Estimate, clopper_pearson
from histomsi.stats.roc import Curve, split_scores

SCREENING_SENSITIVITY = 0.95


def screening_threshold(labels: ArrayLike, scores: ArrayLike, sensitivity: float = SCREENING_SENSITIVITY) -> float:
    """The highest threshold that catches at least this share of the positives. NaN if there are none."""
    positives = np.sort(split_scores(labels, scores)[0])
    if not len(positives):
        return math.nan
    # 0.07 * 100 is a hair over 7.
    caught = max(math.ceil(round(sensitivity * len(positives), 9)), 1)
    return float(positives[-caught])


def youden_threshold(labels: ArrayLike, scores: ArrayLike) -> float:
    """The threshold with the largest sensitivity + specificity; of equals, the most sensitive."""
    if not all(map(len, split_scores(labels, scores))):
        return math.nan
    curve = Curve.of(labels, scores)
    gain = curve.true_positives * curve.false_positives[-1] - curve.false_positives * curve.true_positives[-1]
    return float(curve.thresholds[gain == gain.max()][-1])


def positives_needed(sensitivity: float) -> int:
    """The fewest positives, all of them caught, whose 95% interval lies at or above this sensitivity (below 1)."""
    return math.ceil(math.log(TAIL) / math.log(sensitivity))


def specificity_at_sensitivity(
    labels: ArrayLike, scores: ArrayLike, sensitivity: float = SCREENING_SENSITIVITY
) -> Estimate:
    negatives = split_scores(labels, scores)[1]

    def specificity(threshold: float) -> Estimate:
        return clopper_pearson(int((negatives < threshold).sum()), len(negatives))

    return at_sensitivity(specificity, labels, scores, sensitivity)


def at_sensitivity(
    share: Callable[[float], Estimate], labels: ArrayLike, scores: ArrayLike, sensitivity: float = SCREENING_SENSITIVITY
) -> Estimate:
    """A `share` that grows with the threshold, at the screening threshold, allowing for that being an estimate too.

    The threshold's own interval comes from the order of the positives' scores, and assumes no distribution.
    With fewer than `positives_needed` it has no lower end, so the share could be 0.
    """
    positives, negatives = split_scores(labels, scores)
    if not (len(positives) and len(negatives)):
        return UNDEFINED
    chance_of_so_few_misses = bdtr(np.arange(len(positives) + 1), len(positives), 1 - sensitivity)
    ranks = np.searchsorted(chance_of_so_few_misses, [TAIL, 1 - TAIL]) + np.array([0, 1])
    lowest, highest = np.concatenate([[-np.inf], np.sort(positives), [np.inf]])[ranks]
    found = share(screening_threshold(labels, scores, sensitivity))
    below = math.hypot(found.value - found.low, found.value - share(lowest).value)
    above = math.hypot(found.high - found.value, share(highest).value - found.value)
    return Estimate(found.value, max(found.value - below, 0.0), min(found.value + above, 1.0))
