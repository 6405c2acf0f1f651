import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up import auroc_of, feature_cohort, planted_cohort
from scipy.stats import gmean

import histomsi
from histomsi.methods.aggregation import RULES
from histomsi.methods.bag_size import SizeEffect
from histomsi.methods.idars.sampling import draw, rank, undersample
from histomsi.networks.idars import symmetric_cross_entropy


def train(tmp_path, bags, table, recipe="idars", settings=None, **options):
    options = {"target": "msi", "folds": 0} | options
    return histomsi.train(bags, tmp_path / "run", clinical=table, recipe=recipe, settings=settings, **options)


def test_the_loss_is_wangs():
    logits, labels = torch.tensor([0.0, 2.0, -1.0, 3.0]), torch.tensor([1.0, 1.0, 1.0, 0.0])
    predicted = np.column_stack([1 - logits.sigmoid(), logits.sigmoid()])
    truth = np.eye(2)[labels.int()]
    expected = -2 * (truth * np.log(predicted)).sum(axis=1) - 3 * (predicted * np.log(truth.clip(1e-4))).sum(axis=1)
    assert symmetric_cross_entropy(logits, labels, 2, 3).numpy() == pytest.approx(expected, rel=1e-5)
    assert expected[0] == pytest.approx(15.2018, abs=1e-4)  # 2 ln 2 + 1.5 ln 10,000


def test_each_rule_gives_the_value_worked_out_by_hand():
    scores = np.array([0.1, 0.2, 0.9, 0.6, 0.4, 0.3, 0.8, 0.5, 0.05, 0.15, 0.7, 0.25])
    expected = {"mean": 0.4125, "vote": 4 / 12, "top_ten": 0.48, "maximum": 0.9, "median": 0.35, "above_median": 0.65}
    assert {name: rule(scores) for name, rule in RULES.items()} == pytest.approx(
        expected | {"geometric_mean": gmean(scores)}
    )
    assert [rule(np.array([0.7])) for rule in RULES.values()] == pytest.approx([0.7, 1, 0.7, 0.7, 0.7, 0.7, 0.7])


@given(st.integers(1, 200), st.integers(0, 2**32))
def test_every_slide_gives_fifty_tiles_and_keeps_its_top_five(size, seed):
    rng = np.random.default_rng(seed)
    confidence, first = rng.random(size), draw(size, np.empty(0, int), 50, rng)
    top = rank(first, confidence[first], 5)
    second = draw(size, top, 50, rng)
    assert set(top) == set(sorted(set(first), key=lambda tile: -confidence[tile])[:5])
    assert len(first) == len(second) == 50
    assert set(top) <= set(second)
    assert len(set(first)) == min(size, 50)
    assert np.ptp(np.unique(first, return_counts=True)[1]) <= 1


def test_undersampling_balances_the_tiles():
    drawn = undersample(np.array([5, 100, 3, 40]), np.array([1, 0, 1, 0]), np.random.default_rng(0))
    assert [len(drawn[0]), len(drawn[2]), len(drawn[1]) + len(drawn[3])] == [5, 3, 8]


def rare_signal(bag, label, rng):
    bag[:10] += 0.5 * label
    bag += 0.03 * rng.normal(size=bag.shape[1])


def test_the_top_tiles_converge_on_the_signal_and_ranking_beats_k_0(tmp_path):
    cohort, new = (planted_cohort(n, rare_signal, seed, lambda *_: 200, width=128) for seed, n in enumerate((45, 120)))
    settings = {"members": 1, "best_checkpoint": False}
    ranked = train(tmp_path, *cohort, "idars", settings)
    details = ranked.details["msi"]
    assert np.mean([tiles < 10 for patient, tiles in details.top_tiles.items() if patient % 3 == 0]) > 0.8
    assert details.log.query("iteration == 30")["carried"].min() > 0.7
    aurocs = [
        auroc_of(histomsi.predict(new[0], tmp_path / "new", model=training.model, clinical=new[1]))
        for training in (ranked, train(tmp_path, *cohort, "idars-k0", settings))
    ]
    assert aurocs[0] > aurocs[1] + 0.02


def test_the_best_checkpoint_is_kept_and_a_validation_set_is_honoured(tmp_path):
    bags, table = feature_cohort(150, signal=0.4, width=100)
    table["part"] = np.repeat(["train", "Val", "test"], 50)
    training = train(tmp_path, bags, table, settings={"runs": 1, "rate": 0.01}, split="part")
    details = training.details["msi"]
    assert sorted(details.top_tiles) == list(range(50))
    assert details.kept[0] < 30
    assert details.rules["mean"][0].value == pytest.approx(details.log["auroc"].max())


def test_three_runs_of_four_folds(tmp_path):
    training = train(tmp_path, *feature_cohort(60), settings={"iterations": 2, "members": 1}, folds=None)
    runs = pd.read_csv(tmp_path / "run/repeats.csv").groupby("patient")
    assert runs["fold"].nunique().eq(1).all()
    assert runs["msi_score"].nunique().eq(3).all()
    assert len(training.evaluation.targets["msi"].folds.groups) == 4


def test_no_rule_can_read_the_number_of_tiles(tmp_path):
    def sizes(label, rng):
        return rng.integers(20, 60) if label else rng.integers(1, 6)

    cohort, new = (planted_cohort(300, lambda *_: None, seed, sizes) for seed in (0, 1))
    training = train(tmp_path, *cohort, settings={"aggregation": "maximum", "iterations": 3})
    assert training.details["msi"].rules["maximum"][0].value > 0.8
    assert auroc_of(histomsi.predict(new[0], tmp_path / "new", model=training.model, clinical=new[1])) == pytest.approx(
        0.5, abs=0.1
    )


def test_the_size_effect_of_a_maximum_is_that_of_order_statistics():
    bags = np.random.default_rng(0).random((64, 64))
    effect = SizeEffect.measure(
        lambda drawn: np.array([[bags[p, rows].max()] for p, rows in drawn]), [64] * 64, np.zeros(64), 1
    )
    assert [effect.drift_at(n)[0] for n in (1, 3, 16)] == pytest.approx(
        [n / (n + 1) - 0.5 for n in (1, 3, 16)], abs=0.03
    )


def test_memory_doesnt_hold_the_cohorts_tiles(tmp_path):
    bags, table = planted_cohort(60, lambda *_: None, tiles=lambda *_: 500, width=400)
    train(tmp_path, dict(list(bags.items())[:12]), table, settings={"iterations": 1})
    tracemalloc.start()
    train(tmp_path, bags, table, settings={"iterations": 1})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * sum(bag.nbytes for bag in bags.values())
