import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from histomsi.stats.roc import Curve, auroc, auroc_interval, average_precision, compare_aurocs, delong_variance
from histomsi.stats.thresholds import (
    positives_needed,
    screening_threshold,
    specificity_at_sensitivity,
    youden_threshold,
)

tied_scores = st.lists(st.integers(-4, 6), min_size=2, max_size=30)
cohorts = st.builds(
    lambda positives, negatives: (np.repeat([1, 0], [len(positives), len(negatives)]), np.array(positives + negatives)),
    tied_scores,
    tied_scores,
)


def delong_covariance(labels, models):
    """The definition, over all pairs."""
    wins = np.array([(np.sign(scores[labels == 1, None] - scores[labels == 0]) + 1) / 2 for scores in models])
    return np.cov(wins.mean(axis=2)) / wins.shape[1] + np.cov(wins.mean(axis=1)) / wins.shape[2]


def two_models(patients):
    random = np.random.default_rng(1)
    labels = (random.random(patients) < 0.3).astype(int)
    first = random.normal(size=patients) + 1.5 * labels
    return labels, first.round(1), (first + random.normal(size=patients)).round(1)


@given(cohorts)
def test_areas_and_curve_match_scikit_learn(cohort):
    assert auroc(*cohort) == pytest.approx(roc_auc_score(*cohort))
    assert average_precision(*cohort).value == pytest.approx(average_precision_score(*cohort))
    curve, expected = Curve.of(*cohort), np.array(roc_curve(*cohort, drop_intermediate=False))[:, 1:]
    np.testing.assert_allclose([curve.false_positive_rate, curve.sensitivity, curve.thresholds], expected)


@given(cohorts)
def test_delong_variance_matches_its_definition(cohort):
    assert delong_variance(*cohort) == pytest.approx(delong_covariance(cohort[0], [cohort[1]]))


@given(cohorts)
def test_auroc_interval_has_width_and_mirrors(cohort):
    labels, scores = cohort
    estimate = auroc_interval(labels, scores)
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    assert estimate.high - estimate.low > 0.01
    assert vars(auroc_interval(labels, -scores).complement()) == pytest.approx(vars(estimate))


def test_a_large_cohort_gets_the_plain_delong_intervals():
    labels, first, second = two_models(1500)
    covariance = delong_covariance(labels, [first, second])
    estimate = auroc_interval(labels, first)
    expected = norm.interval(0.95, roc_auc_score(labels, first), math.sqrt(covariance[0, 0]))
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.002)
    difference = compare_aurocs(labels, first, second).difference
    expected = norm.interval(0.95, difference.value, math.sqrt([1, -1] @ covariance @ [1, -1]))
    assert (difference.low, difference.high) == pytest.approx(expected, abs=0.002)


def test_paired_p_matches_delongs_definition():
    labels, first, second = two_models(120)
    gap = roc_auc_score(labels, first) - roc_auc_score(labels, second)
    error = math.sqrt([1, -1] @ delong_covariance(labels, [first, second]) @ [1, -1])
    difference, p = compare_aurocs(labels, first, second)
    assert (difference.value, p) == pytest.approx((gap, 2 * norm.sf(abs(gap) / error)))


def test_a_model_does_not_differ_from_itself_on_the_patients_in_common():
    labels, first, _ = two_models(80)
    difference, p = compare_aurocs(labels, first, np.where(np.arange(80) < 20, np.nan, first))
    assert (difference.value, p) == (0, 1)


def test_perfect_separation_of_a_few_patients_proves_little():
    estimate = auroc_interval([0] * 5 + [1] * 5, range(10))
    assert (estimate.value, estimate.high) == (1, 1)
    assert estimate.low < 0.7


def test_missing_values_are_left_out_and_infinite_scores_are_ranked():
    assert auroc([1, 1, 0, 0, np.nan], [np.inf, np.nan, -np.inf, 3, 9]) == 1


@pytest.mark.parametrize("labels", [[0, 0, 0], [1, 1, 1]])
def test_one_class_is_undefined(labels):
    scores = [0.1, 0.2, 0.3]
    estimates = [metric(labels, scores) for metric in (auroc_interval, average_precision, specificity_at_sensitivity)]
    assert not any(estimate.defined for estimate in [*estimates, compare_aurocs(labels, scores, scores).difference])
    assert math.isnan(youden_threshold(labels, scores))


@given(cohorts, st.sampled_from([0.07, 0.5, 0.9, 0.95, 1.0]))
def test_screening_threshold_is_the_highest_that_catches_enough(cohort, sensitivity):
    labels, scores = cohort
    expected = max(value for value in scores if np.mean(scores[labels == 1] >= value) >= sensitivity)
    assert screening_threshold(labels, scores, sensitivity) == expected
    assert specificity_at_sensitivity(labels, scores, sensitivity).value == np.mean(scores[labels == 0] < expected)


@given(cohorts)
def test_youden_threshold_has_the_largest_index(cohort):
    labels, scores = cohort
    false_positive_rate, sensitivity, _ = roc_curve(labels, scores)
    calls = scores >= youden_threshold(labels, scores)
    assert calls[labels == 1].mean() - calls[labels == 0].mean() == pytest.approx(
        max(sensitivity - false_positive_rate)
    )


@pytest.mark.parametrize("sensitivity", [0.8, 0.9, 0.95, 0.99])
def test_positives_needed_is_the_fewest_that_can_show_the_sensitivity(sensitivity):
    needed = positives_needed(sensitivity)
    fewer, enough = (binomtest(count, count).proportion_ci().low for count in (needed - 1, needed))
    assert fewer < sensitivity <= enough


@pytest.mark.parametrize(("positives", "bounded"), [(71, False), (72, True)])
def test_too_few_positives_put_no_floor_under_the_specificity(positives, bounded):
    labels = np.repeat([0, 1], [100, positives])
    assert (specificity_at_sensitivity(labels, np.arange(len(labels))).low > 0) == bounded


def test_perfect_separation_has_the_exact_bound_of_the_smaller_class():
    labels = np.repeat([1, 0], [36, 206])
    assert auroc_interval(labels, labels).low == pytest.approx(0.025 ** (1 / 36))
