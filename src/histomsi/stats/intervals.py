"""Estimates with 95% intervals: shares, weighted shares, bounded means and predictive values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, expit, logit, ndtri

TAIL = 0.025
Z = float(ndtri(1 - TAIL))
# With fewer patients in a cell, even Mercaldo's adjusted interval can miss the truth half the time, so it is widened.
SMALLEST_SAFE_CELL = 3


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. NaN means that the data don't define it."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def defined(self) -> bool:
        return not math.isnan(self.value)

    def complement(self) -> "Estimate":
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low)


UNDEFINED = Estimate()


def clopper_pearson(successes: float, trials: float) -> Estimate:
    """The exact binomial interval. `successes` may be fractional."""
    if not trials > 0:
        return UNDEFINED
    failures = trials - successes
    low = betaincinv(successes, failures + 1, TAIL) if successes > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - TAIL) if failures > 0 else 1.0
    return Estimate(float(successes / trials), float(low), float(high))


def mean_share(
    shares: Sequence[Estimate], weights: Sequence[float] | None = None, *, independent: bool = True
) -> Estimate:
    """A weighted mean. The margins of independent shares add in quadrature; of others, in full."""
    if not shares:
        return UNDEFINED
    values, lows, highs = np.array([[share.value, share.low, share.high] for share in shares]).T
    weight = np.full(len(shares), 1 / len(shares)) if weights is None else np.asarray(weights)
    below, above = np.linalg.norm(weight * [values - lows, highs - values], ord=2 if independent else 1, axis=1)
    value = weight @ values
    return Estimate(*np.clip([value, value - below, value + above], 0, 1).tolist())


def bounded_mean(values: ArrayLike) -> Estimate:
    """The mean of values between 0 and 1, however skewed. For zeros and ones this is Clopper-Pearson.

    Each bound allows for one more value at that end of the scale, and takes its quantile from the beta
    distribution with the mean and variance of the Bayesian bootstrap.
    """
    sample = np.asarray(values, dtype=float)
    if not sample.size:
        return UNDEFINED

    def bound(extreme: float, quantile: float) -> float:
        padded = np.append(sample, extreme)
        mean, variance = padded.mean(), padded.var() / (padded.size + 1)
        if variance == 0:
            return extreme
        size = mean * (1 - mean) / variance - 1
        return float(betaincinv(mean * size, (1 - mean) * size, quantile))

    return Estimate(float(sample.mean()), bound(0.0, TAIL), bound(1.0, 1 - TAIL))


def mercaldo(true_calls: int, cases: int, false_calls: int, others: int, prevalence: float) -> Estimate:
    """The share of calls that are right, where cases have this prevalence (Mercaldo et al. 2007).

    `true_calls` of the `cases` and `false_calls` of the `others` got the call: that is the PPV when the cases
    are the positives, and the NPV when they are the negatives.
    """
    if not (cases and others and true_calls + false_calls):
        return UNDEFINED
    right, wrong = prevalence * true_calls / cases, (1 - prevalence) * false_calls / others
    smallest_cell = min(true_calls, cases - true_calls, false_calls, others - false_calls)
    extra = Z**2 / 2 if smallest_cell == 0 else 0.0
    hits, misses = true_calls + extra, false_calls + extra
    all_cases, all_others = cases + 2 * extra, others + 2 * extra
    centre = logit(prevalence) + math.log(hits / all_cases) - math.log(misses / all_others)
    margin = Z * math.sqrt(1 / hits - 1 / all_cases + 1 / misses - 1 / all_others)
    low, high = float(expit(centre - margin)), float(expit(centre + margin))
    if smallest_cell < SMALLEST_SAFE_CELL:
        rates = clopper_pearson(true_calls, cases), clopper_pearson(false_calls, others)
        odds = prevalence / (1 - prevalence)
        low = min(low, 1 - 1 / (1 + _lowest_ratio(*rates) * odds))
        high = max(high, 1 / (1 + _lowest_ratio(*rates[::-1]) / odds))
    return Estimate(right / (right + wrong), low, high)


def _lowest_ratio(top: Estimate, bottom: Estimate) -> float:
    """The lower bound of a ratio of independent shares, from their own bounds (the MOVER method)."""
    if top.value == 0:
        return 0.0
    product, near = top.value * bottom.value, top.low * (2 * top.value - top.low)
    return near / (product + math.sqrt(product**2 - near * bottom.high * (2 * bottom.value - bottom.high)))
