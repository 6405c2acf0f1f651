import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histomsi.cohort.folds import make_folds, split_folds
from histomsi.errors import InputError


def cohort(positives, negatives, unlabelled=0):
    return np.repeat([1, 0, np.nan], [positives, negatives, unlabelled])


@given(st.integers(5, 20), st.integers(5, 60), st.integers(0, 8), st.integers(2, 5), st.integers(-5, 2**40))
def test_each_class_is_spread_evenly(positives, negatives, unlabelled, n_folds, seed):
    labels = cohort(positives, negatives, unlabelled)
    folds = make_folds(labels, n_folds, seed)
    for members in (labels == 1, labels == 0, np.isnan(labels)):
        assert np.ptp(np.bincount(folds[members], minlength=n_folds)) <= 1


def test_the_seed_decides():
    first, again, other = (make_folds(cohort(10, 40), 5, seed).tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_groups_stay_whole_however_they_are_spelled():
    sites = np.arange(80) % 8
    folds = make_folds(cohort(20, 60), 4, 0, [f"{'Site ' if row < 40 else 'site_'}{sites[row]}" for row in range(80)])
    assert set(folds) == {0, 1, 2, 3}
    assert len(set(zip(sites, folds, strict=True))) == 8


@pytest.mark.parametrize(
    "labels, n_folds, groups, message",
    [
        (cohort(3, 20), 5, None, "3 positive and 20 negative. Give --folds 3"),
        (cohort(0, 20), 2, None, "Check the labels"),
        (cohort(5, 5), 1, None, "2 folds or more"),
        (cohort(5, 5), 3, list("ababababab"), "2 groups"),
        (cohort(5, 5), 2, list("aaaaabcbcb"), "fall in one fold"),
    ],
)
def test_impossible_folds(labels, n_folds, groups, message):
    with pytest.raises(InputError, match=message):
        make_folds(labels, n_folds, 0, groups)


@pytest.mark.parametrize(
    "values, expected",
    [
        ("Train,val,TEST,training", [-1, -1, 0, -1]),
        ("10,2,1.0,2", [2, 1, 0, 1]),
        ("fold 2,Fold_10,fold2", [0, 1, 0]),
        ("b,a,B", [1, 0, 1]),
        ("-1,0,1", [-1, 0, 1]),
    ],
)
def test_split_column(values, expected):
    assert split_folds(pd.Series(values.split(","))).tolist() == expected


@pytest.mark.parametrize(
    "values, message",
    [
        ("train,test,", "no split for 1 patient"),
        ("train,test,tset", "'tset'"),
        ("train,val", "hold out as test"),
        ("1,2,1,2,1,2,x", "'x'"),
        ("1,1", "1 different value"),
    ],
)
def test_unusable_split_column(values, message):
    with pytest.raises(InputError, match=message):
        split_folds(pd.Series(values.split(","), name="split"))
