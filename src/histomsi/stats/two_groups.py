"""Comparing the means of two groups of different patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr, stdtrit

from histomsi.stats.intervals import TAIL, UNDEFINED, Estimate


@dataclass(frozen=True)
class Contrast:
    positive: Estimate = UNDEFINED
    negative: Estimate = UNDEFINED
    difference: Estimate = UNDEFINED
    p: float = math.nan


def welch(positives: np.ndarray, negatives: np.ndarray) -> Contrast:
    """Means with t intervals, and Welch's two-sided test. Each group needs two values or more, and none below 0."""
    groups = positives, negatives
    variances = np.array([group.var(ddof=1) / len(group) for group in groups])
    freedoms = np.array([len(group) - 1 for group in groups])
    means = map(_t_interval, (group.mean() for group in groups), variances, freedoms)
    positive, negative = (replace(mean, low=max(mean.low, 0)) for mean in means)
    difference = positive.value - negative.value
    if not any(np.ptp(group) for group in groups):
        return Contrast(positive, negative, Estimate(difference))
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    p = 2 * stdtr(freedom, -abs(difference) / math.sqrt(variances.sum()))
    return Contrast(positive, negative, _t_interval(difference, variances.sum(), freedom), float(p))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Each p allowing for the number of tests. An undefined one stays so, and isn't a test."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.isfinite(adjusted).sum()]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def _t_interval(value: float, variance: float, freedom: float) -> Estimate:
    margin = stdtrit(freedom, 1 - TAIL) * math.sqrt(variance)
    return Estimate(float(value), float(value - margin), float(value + margin))
