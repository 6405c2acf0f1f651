import itertools
import math

import numpy as np
import pytest

from histomsi.stats.dependence import distance_correlation_test, squared_distance_correlation


def distance_covariance(x, y):
    """The U-statistic over all ordered sets of four rows, with no centring of matrices."""
    a, b = (np.linalg.norm(points[:, None] - points, axis=2) for points in (x, y))
    rows = itertools.permutations(range(len(x)), 4)
    return np.mean([a[i, j] * (b[i, j] + b[k, m] - 2 * b[i, k]) for i, j, k, m in rows])


@pytest.mark.parametrize("one_hot", [False, True])
def test_matches_the_u_statistic(one_hot):
    random = np.random.default_rng(0)
    x = random.normal(size=(11, 3))
    y = np.eye(3)[x.argmax(axis=1)] if one_hot else x[:, :1] ** 2
    expected = distance_covariance(x, y) / math.sqrt(distance_covariance(x, x) * distance_covariance(y, y))
    assert squared_distance_correlation(x, y.squeeze()) == pytest.approx(expected)


def test_finds_dependence_that_pearson_misses():
    x = np.linspace(-1, 1, 60)
    assert distance_correlation_test(x, x**2, permutations=199) == (squared_distance_correlation(x, x**2), 1 / 200)


def test_independent_data_rarely_raise_an_alarm():
    random = np.random.default_rng(0)
    cohorts = [(random.normal(size=(30, 50)), np.eye(3)[random.integers(3, size=30)]) for _ in range(200)]
    values, p = np.array([distance_correlation_test(*cohort, permutations=39) for cohort in cohorts]).T
    assert abs(values.mean()) < 0.01
    assert 0.01 < np.mean(p <= 0.05) < 0.09


@pytest.mark.parametrize("y", [np.ones(8), np.eye(8), np.arange(3), np.arange(0)], ids=str)
def test_undefined_without_variation_or_rows(y):
    assert np.isnan(distance_correlation_test(np.arange(len(y)), y)).all()
