"""Whether scores can be read as probabilities."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from histomsi.stats.intervals import UNDEFINED, Estimate, Z, bounded_mean, clopper_pearson
from histomsi.stats.logistic import fit_logistic
from histomsi.stats.roc import split_scores

SMALLEST_PROBABILITY = 1e-6
PATIENTS_PER_BIN = 30
MOST_BINS = 10


class CalibrationBin(NamedTuple):
    mean_score: float
    observed: Estimate


def are_probabilities(scores: ArrayLike) -> bool:
    values = np.asarray(scores, dtype=float)
    return not ((values < 0) | (values > 1)).any()


def clipped_logit(probabilities: ArrayLike) -> np.ndarray:
    return logit(np.clip(np.asarray(probabilities, dtype=float), SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY))


def brier_score(labels: ArrayLike, probabilities: ArrayLike) -> Estimate:
    positives, negatives = split_scores(labels, probabilities)
    return bounded_mean(np.concatenate([1 - positives, negatives]) ** 2)


def calibration_slope(labels: ArrayLike, probabilities: ArrayLike) -> Estimate:
    """The slope of the label on the score's logit: 1 is right, and less means that the scores are too extreme.

    Undefined unless the classes overlap, since the fit then has no maximum.
    """
    positives, negatives = split_scores(labels, clipped_logit(probabilities))
    if positives.min(initial=np.inf) >= negatives.max(initial=-np.inf):
        return UNDEFINED
    if negatives.min() >= positives.max():
        return UNDEFINED
    logits = np.concatenate([positives, negatives])
    scale = float(logits.std())
    standard = (logits - logits.mean()) / scale
    slope, intercept = fit_logistic(standard[:, None], np.arange(len(logits)) < len(positives))
    fitted = expit(slope * standard + intercept)
    weights = fitted * (1 - fitted)
    margin = Z / math.sqrt(weights @ (standard - np.average(standard, weights=weights)) ** 2)
    return Estimate(*(float(end / scale) for end in (slope, slope - margin, slope + margin)))


def calibration_curve(labels: ArrayLike, probabilities: ArrayLike) -> list[CalibrationBin]:
    """The share of positives in groups of about equal size. Equal scores stay in one group."""
    positives, negatives = split_scores(labels, probabilities)
    scores = np.concatenate([positives, negatives])
    if not len(scores):
        return []
    count = min(max(len(scores) // PATIENTS_PER_BIN, 2), MOST_BINS)
    edges = np.quantile(scores, np.arange(1, count) / count, method="lower")
    bins = np.searchsorted(edges, scores)
    sizes, totals = np.bincount(bins), np.bincount(bins, scores)
    found = np.bincount(bins[: len(positives)], minlength=len(sizes))
    return [
        CalibrationBin(float(total / size), clopper_pearson(hits, size))
        for size, total, hits in zip(sizes, totals, found, strict=True)
        if size
    ]
