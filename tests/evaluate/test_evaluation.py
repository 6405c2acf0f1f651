import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from histomsi.analysis.evaluation import evaluate_predictions
from histomsi.analysis.subgroups import banded
from histomsi.errors import InputError


def msi(frame, **options):
    return evaluate_predictions(frame, ["msi"], **options).targets["msi"]


def warns(target, phrase):
    return any(phrase in caution for caution in target.cautions)


def reference_auroc(frame, column="msi_score"):
    return pytest.approx(roc_auc_score(frame["msi_label"], frame[column]))


def test_a_given_threshold_outranks_stored_calls_which_outrank_youden(predictions):
    labels, scores = predictions["msi_label"], predictions["msi_score"]
    stored = predictions.assign(msi_call=(scores >= 0.7).astype("Int64"))
    for target, cut in ((msi(stored, threshold=0.3), 0.3), (msi(stored), 0.7)):
        assert target.metrics["sensitivity"].value == recall_score(labels, scores >= cut)
        assert target.metrics["specificity"].value == recall_score(labels, scores >= cut, pos_label=0)
        assert target.cautions == []
    assert warns(msi(predictions), "chosen on the scored patients")


def test_prevalence_is_15_percent_for_msi_and_else_the_cohorts(predictions):
    both = predictions.assign(braf_score=predictions["msi_score"], braf_label=predictions["msi_label"])
    targets = evaluate_predictions(both, ["msi", "braf"], threshold=0.4).targets
    assert [target.prevalence.value for target in targets.values()] == [0.15, 0.25]
    assert targets["braf"].metrics["ppv"].value == pytest.approx(
        both.loc[both["braf_score"] >= 0.4, "braf_label"].mean()
    )
    targets = evaluate_predictions(both, ["msi", "braf"], prevalence={"BRAF": 0.1}).targets
    assert [target.prevalence.value for target in targets.values()] == [0.15, 0.1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prevalence": 15}, "0.15 for 15%"),
        ({"prevalence": {"kras": 0.4}}, "'kras'"),
        ({"threshold": np.nan}, "finite"),
    ],
)
def test_bad_options_are_named(predictions, options, message):
    with pytest.raises(InputError, match=message):
        msi(predictions, **options)


def test_patients_of_the_training_set_stay_out(predictions):
    evaluation = evaluate_predictions(predictions.assign(in_training=np.arange(120) < 40), ["msi"])
    assert evaluation.in_training == 40
    assert evaluation.metrics["msi"]["auroc"].value == reference_auroc(predictions[40:])
    assert evaluation.targets["msi"].counts["without_score"] == 0


def test_one_slide_in_training_takes_the_patient_out(predictions):
    slides = pd.concat([predictions.assign(in_training=0), predictions[:8].assign(in_training=1)])
    assert msi(slides).counts["patients"] == 112


def test_unscored_and_young_patients_save_no_test(predictions):
    predictions.loc[:19, ["status", "msi_score"]] = "no tumour", np.nan
    ages = pd.DataFrame({"age": np.where(np.arange(120) >= 100, "45", "60")}, index=predictions["patient"])
    target = msi(predictions, threshold=0.4, prevalence=0.25, subgroups=ages, always_tested=["050"])
    skipped = (predictions["msi_score"][:100].drop(50) < 0.4).sum()
    assert target.metrics["tests_saved"].value == pytest.approx(skipped / 120)
    assert target.metrics["auroc"].value == reference_auroc(predictions[20:])
    assert warns(target, "(no tumour)")


def test_repeats_count_each_patient_once(predictions):
    random = np.random.default_rng(1)
    runs = [
        predictions.assign(
            run=run, fold=random.permutation(120) % 3, msi_score=predictions["msi_score"] ** random.uniform(0.5, 2, 120)
        )
        for run in range(2)
    ]
    rows = pd.concat(runs)
    target = msi(rows)
    assert target.confusion.positives == 30
    assert target.metrics["auroc"].value == reference_auroc(rows.groupby("patient").mean(numeric_only=True))
    for spread, columns in ((target.runs, ["run"]), (target.folds, ["run", "fold"])):
        aurocs = [roc_auc_score(part["msi_label"], part["msi_score"]) for _, part in rows.groupby(columns)]
        assert (spread.mean.value, spread.sd) == pytest.approx((np.mean(aurocs), np.std(aurocs, ddof=1)))
    assert not warns(target, "leak")


def test_a_patient_in_two_folds_is_called_a_leak(predictions):
    rows = pd.concat([predictions.assign(fold=np.arange(120) % 3), predictions[:1].assign(fold=2)])
    assert warns(msi(rows), "More than one fold holds 1 patient: 000")


def test_folds_and_sites_without_positives_are_undefined(predictions):
    few = predictions.assign(msi_label=(np.arange(120) < 3).astype(int), fold=np.arange(120) % 5)
    sites = pd.DataFrame({"site": ["A"] * 60 + ["B"] * 50}, index=few["patient"][:110])
    target = msi(few, subgroups=sites)
    assert [fold.auroc.defined for fold in target.folds.groups] == [True, True, True, False, False]
    assert [(site.name, site.positives, site.negatives, site.auroc.defined) for site in target.subgroups["site"]] == [
        ("A", 3, 57, True),
        ("B", 0, 50, False),
        ("not recorded", 0, 10, False),
    ]
    assert warns(target, "fold 3, fold 4")
    assert warns(target, "only 3 positives")


def test_the_image_score_is_compared_on_patients_who_have_it(predictions):
    predictions["msi_image_score"] = np.where(np.arange(120) < 100, np.random.default_rng(2).random(120), np.nan)
    metrics, imaged = msi(predictions).metrics, predictions[:100]
    assert metrics["auroc_image"].value == reference_auroc(imaged, "msi_image_score")
    assert metrics["auroc_image"].value + metrics["auroc_minus_image"].value == reference_auroc(imaged)


def test_labels_that_disagree_stop_the_run(predictions):
    with pytest.raises(InputError, match="'004' disagree"):
        msi(pd.concat([predictions, predictions[4:5].assign(msi_label=0)]))


def test_one_class_gives_only_what_a_threshold_defines(predictions):
    negatives = predictions.query("msi_label == 0")
    assert {name for name, estimate in msi(negatives).metrics.items() if estimate.defined} == {"brier"}
    target = msi(negatives, threshold=0.5)
    assert {name for name, estimate in target.metrics.items() if estimate.defined} == {"brier", "specificity", "fpr"}
    assert warns(target, "No scored patient is positive")


def test_unbounded_scores_are_ranked_but_not_calibrated(predictions):
    target = msi(predictions.assign(msi_score=predictions["msi_score"] * 30 - 5))
    assert target.metrics["auroc"].value == reference_auroc(predictions)
    assert not target.metrics["brier"].defined
    assert warns(target, "aren't probabilities")


def test_averaging_keeps_ties(predictions):
    positives = predictions.query("msi_label == 1")
    target = msi(pd.concat([predictions, positives, positives]).assign(msi_score=0.1))
    assert target.metrics["auroc"].value == 0.5
    assert warns(target, "All scores are tied")


def test_reversed_scores_are_pointed_out(predictions):
    assert warns(msi(predictions.assign(msi_score=1 - predictions["msi_score"])), "Negatives score higher")


@pytest.mark.parametrize(
    ("name", "values", "groups"),
    [
        ("Age", [49.9, 50, 70, None], ["under 50", "50 to 69", "70 or over"]),
        ("stage", ["II", "ii", "I", "NA"], ["I", "II"]),
        ("grade", [10, 9, 2], ["2", "9", "10"]),
        ("size", range(1, 21), ["1 to 5", "6 to 10", "11 to 15", "16 to 20"]),
        ("site", range(20), list(map(str, range(20)))),
    ],
)
def test_columns_become_ordered_groups(name, values, groups):
    assert list(banded(pd.Series(values, name=name)).dropna().sort_values().unique()) == groups
