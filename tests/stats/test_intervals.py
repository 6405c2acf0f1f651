import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from stats.simulated_coverage import Population, coverage

from histomsi.stats.confusion import Confusion
from histomsi.stats.intervals import bounded_mean, clopper_pearson

counts = st.integers(1, 200).flatmap(lambda trials: st.tuples(st.integers(0, trials), st.just(trials)))


def ends(estimate):
    return [estimate.value, estimate.low, estimate.high]


@given(counts)
def test_clopper_pearson_matches_scipy(count):
    expected = binomtest(*count).proportion_ci()
    assert ends(clopper_pearson(*count)) == pytest.approx([count[0] / count[1], *expected], abs=1e-9)


@given(counts)
def test_a_bounded_mean_of_zeros_and_ones_is_clopper_pearson(count):
    ones, trials = count
    assert ends(bounded_mean([1] * ones + [0] * (trials - ones))) == pytest.approx(ends(clopper_pearson(*count)))


def test_all_of_table_5_of_the_xdeep_paper(shared_data):
    compared = 0
    for row in pd.read_csv(shared_data / "oracles" / "table5.csv").to_dict("records"):
        confusion = Confusion(row["true_positives"], row["positives"], row["true_negatives"], row["negatives"])
        for name in ("sensitivity", "specificity", "ppv", "npv", "accuracy"):
            published = [row[name + suffix] / 100 for suffix in ("", "_low", "_high")]
            assert ends(confusion.metrics(0.15)[name]) == pytest.approx(published, abs=0.001), (row["experiment"], name)
            compared += len(published)
    assert compared == 135


def test_predictive_values_of_mercaldos_own_example():
    confusion = Confusion(true_positives=240, positives=418, true_negatives=288, negatives=375)
    assert ends(confusion.ppv(0.03)) == pytest.approx([0.0711, 0.0589, 0.0856], abs=1e-4)
    assert ends(confusion.npv(0.03)) == pytest.approx([0.9831, 0.9809, 0.9851], abs=1e-4)


@given(counts, counts, st.floats(0.001, 0.999))
def test_intervals_hold_their_value_and_have_width(positives, negatives, prevalence):
    for estimate in Confusion(*positives, *negatives).metrics(prevalence).values():
        if estimate.defined:
            assert 0 <= estimate.low <= estimate.value + 1e-12 <= estimate.high + 2e-12 <= 1 + 2e-12
            assert estimate.low < estimate.high


def test_accuracy_is_stratified_when_the_cohort_is_enriched():
    confusion = Confusion(true_positives=480, positives=500, true_negatives=40, negatives=50)
    assert confusion.accuracy(0.15) == confusion.stratified_accuracy(0.15)
    assert confusion.accuracy(0.15).low < 0.72


def test_without_positives_only_the_negatives_rates_are_defined():
    metrics = Confusion.of([0, 0, 0], [0, 1, 0]).metrics(0.15)
    assert {name for name, estimate in metrics.items() if estimate.defined} == {"specificity", "fpr"}


def test_ppv_is_undefined_when_nobody_is_called_positive():
    assert not Confusion.of([1, 0], [0, 0]).ppv(0.15).defined


@pytest.mark.parametrize(
    ("population", "patients"),
    [
        (Population(0.98, 0.15), 30),
        (Population(0.6, 0.05, spread=2), 100),
        (Population(0.6, 0.9), 100),
        (Population(0.98, 0.02, spread=2), 500),
        (Population(0.98, 0.12, spread=2), 500),
        (Population(0.85, 0.3), 500),
    ],
)
def test_every_interval_covers_the_truth(population, patients):
    assert {name: share for name, share in coverage(population, patients, 600).items() if share < 0.93} == {}
