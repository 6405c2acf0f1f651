import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histomsi.stats.segmentation import Instances, compare, summarise


def boxes(*nuclei, shape=(60, 120)):
    labels = np.zeros(shape, int)
    for number, (left, top, width, height, _) in enumerate(nuclei, 1):
        labels[top : top + height, left : left + width] = number
    return Instances(labels, np.array([nucleus[-1] for nucleus in nuclei], int))


def test_a_case_worked_out_on_paper():
    truth = boxes((0, 0, 10, 10, 0), (30, 0, 10, 10, 0), (60, 0, 10, 10, 1), (0, 40, 5, 4, 1))
    # Exact; shifted by 2 and mistyped; exactly half, which is no match; and made up.
    found = boxes((0, 0, 10, 10, 0), (32, 0, 10, 10, 1), (60, 0, 5, 10, 1), (100, 40, 6, 5, 0))
    figures = summarise([compare(truth, found)], {"a": [0], "b": [1], "either": [0, 1], "absent": [2]})
    expected = {
        "dice": 2 * 230 / (320 + 280),
        "aji": 230 / (100 + 120 + 100 + 20 + 30),
        "dq": 2 / (2 + 1 + 1),
        "sq": (1 + 2 / 3) / 2,
        "pq": (1 + 2 / 3) / 4,
        "f_detection": 6 / 8,
        "f_a": 2 / (2 + 2 + 1),
        "f_b": 2 / (2 + 2 + 1),
        "f_either": 6 / 8,
        "f_absent": np.nan,
    }
    assert {name: figure.value for name, figure in figures.items()} == pytest.approx(expected, nan_ok=True)


def test_a_merged_pair_is_counted_twice_by_aji():
    scores = compare(boxes((0, 0, 10, 10, 0), (10, 0, 10, 10, 0)), boxes((0, 0, 20, 10, 0))).scores
    assert (scores["dice"], scores["aji"], scores["pq"]) == (1, 0.5, 0)


@pytest.mark.parametrize(("shift", "f"), [(12, 1), (13, 0)])
def test_centres_are_paired_within_12_px(shift, f):
    agreement = compare(boxes((0, 0, 4, 4, 0)), boxes((shift, 0, 4, 4, 0)))
    assert summarise([agreement], {})["f_detection"].value == f


def test_empty_fields_are_undefined_and_stay_out_of_the_mean():
    one = boxes((0, 0, 10, 10, 0))
    assert np.isnan(list(compare(boxes(), boxes()).scores.values())).all()
    fields = [compare(boxes(), boxes()), compare(one, one), compare(one, boxes()), compare(boxes(), one)]
    pq = summarise(fields, {})["pq"]
    assert pq.low < pq.value == pytest.approx(1 / 3) and pq.value < pq.high


@given(st.integers(0, 10**6))
def test_agrees_with_the_definitions_on_sets_of_pixels(seed):
    rng = np.random.default_rng(seed)
    places = rng.integers((0, 0, 4, 4), (30, 30, 12, 12), (6, 4))

    def drawn(rectangles):
        labels = boxes(*((*rectangle, 0) for rectangle in rectangles)).labels
        labels = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        sets = [set(np.flatnonzero(labels == number)) for number in range(1, labels.max() + 1)]
        return Instances(labels, np.zeros(len(sets), int)), sets

    (truth, trues), (found, founds) = drawn(places), drawn(places[1:] + rng.integers(3, size=(5, 4)))
    matched = [iou for a in trues for b in founds if (iou := len(a & b) / len(a | b)) > 0.5]
    shared, union, unused = 0, 0, list(founds)
    for true in trues:
        best = max([set(), *founds], key=lambda other: len(true & other) / len(true | other))
        shared, union = shared + len(true & best), union + len(true | best)
        unused = [other for other in unused if other != best]
    scores = compare(truth, found).scores
    misses = len(trues) + len(founds) - 2 * len(matched)
    assert scores["pq"] == pytest.approx(sum(matched) / (len(matched) + misses / 2))
    assert scores["aji"] == pytest.approx(shared / (union + sum(map(len, unused))))
