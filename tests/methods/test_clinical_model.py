import itertools
import math

import catboost
import numpy as np
import pandas as pd
import pytest
from made_up import auroc_of, feature_cohort
from scipy.special import expit, logit

import histomsi
from histomsi.errors import InputError
from histomsi.methods.tile_features import TileFeatures
from histomsi.methods.trees import _early_stop


def table_of(patients, seed=0):
    rng = np.random.default_rng(seed)
    age, right = rng.uniform(30, 90, patients).round(), rng.random(patients) < 0.4
    # The young and the old are both at risk, which no straight line can say.
    positive = rng.random(patients) < expit(-3 + 2.5 * (np.abs(age - 60) > 18) + 1.5 * right)
    return pd.DataFrame(
        {
            "patient": [f"{seed}-{number}" for number in range(patients)],
            "MSI status": np.where(positive, "MSI-H", "MSS"),
            "Age": age,
            "Sex": rng.choice(["F", "M"], patients),
            "Side": np.where(right, "right", "left"),
            "Bethesda 1": np.where(age < 42, "yes", "no"),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("E2")
    return out, histomsi.train(None, out, clinical=table_of(500), recipe="E2", folds=2, settings={"inner_folds": 4})


def test_catboost_learns_from_the_table_alone_and_its_file_scores_new_patients(trained, tmp_path):
    out, training = trained
    assert training.model.card.clinical.names == ["age", "side", "sex", "Bethesda 1"]
    assert auroc_of(training) > 0.75
    loaded, kept = (histomsi.predict(None, tmp_path, model=m, clinical=table_of(60, 1)) for m in (out, training.model))
    assert auroc_of(loaded) > 0.7
    assert loaded.predictions.equals(kept.predictions)
    assert {path.stem for path in out.glob("figures/method*")} == {
        f"method_1_{view}" for view in ("ranking", "beeswarm", "redundancy", "force")
    }


def test_shap_ranks_the_variables_and_finds_the_redundant_pair(trained):
    details = trained[1].details["msi"]
    assert np.abs(details.shap).mean(axis=0).argsort()[-2:].tolist() == [1, 0]
    assert sorted(details.redundancy[0, :2]) == [0, 3]
    assert details.redundancy[0, 2] < 0.5 < details.redundancy[1, 2]


def test_a_missing_age_is_not_taken_for_the_youngest(trained, tmp_path):
    rows = pd.DataFrame({"patient": list("abc"), "age": ["31", "", "60"], "side": "left", "sex": "F"})
    young, missing, middle = histomsi.predict(None, tmp_path, model=trained[0], clinical=rows).predictions["msi_score"]
    assert young > 1.3 * missing > 1.3**2 * middle
    model = catboost.CatBoost().load_model(blob=trained[1].model.scorers[0].blobs[0].tobytes())
    assert model.tree_count_ == trained[1].details["msi"].trees


def test_early_stopping_waits_only_so_long():
    assert [_early_stop(np.array([1, 3, 2, 2, 2, 9]), patience) for patience in (3, 4)] == [2, 6]


def test_a_table_with_nothing_to_learn_from_is_refused(trained, tmp_path):
    table = table_of(60)
    with pytest.raises(InputError, match="--use"):
        histomsi.train(None, tmp_path / "a", clinical=table[["patient", "MSI status"]], target="msi")
    with pytest.raises(InputError, match="the same clinical inputs"):
        histomsi.train(None, tmp_path / "a", clinical=table.assign(Sex="F"), target="msi", use="sex")
    with pytest.raises(InputError, match="needs a --clinical table with"):
        histomsi.predict(None, tmp_path / "b", model=trained[0], clinical=table[["patient"]])


def test_contributions_are_the_shapley_values_of_the_scores_with_inputs_left_out(tmp_path):
    bags, table = feature_cohort(120)
    table["age"] += 10 * (table["msi"] == "MSI-H")
    model = histomsi.train(bags, tmp_path / "t", clinical=table, target="msi", use=["age", "sex"], folds=0).model
    inputs = ("image", "age", "sex")
    subsets = [frozenset(s) for size in (1, 2, 3) for s in itertools.combinations(inputs, size)]
    rows = [{"patient": f"p{n}", "age": "88" * ("age" in s), "sex": "F" * ("sex" in s)} for n, s in enumerate(subsets)]
    images = {f"p{number}": bags["0-000"] for number, subset in enumerate(subsets) if "image" in subset}
    result = histomsi.predict(images, tmp_path / "p", model=model, clinical=pd.DataFrame(rows), all_rows=True)
    worth, predictor = dict(zip(subsets, logit(result.predictions["msi_score"]), strict=True)), model.predictors["msi"]
    # With no variable, each is at its mean.
    evidence = model.evidence(TileFeatures.of_rows(bags["0-000"], 256), np.empty((1, 0)))[0]
    worth[frozenset(["image"])] = logit(predictor.combined.probabilities(evidence, np.full((1, 2), np.nan)).score[0])
    worth[frozenset()] = predictor.clinical.coefficients[-1]
    expected = [
        sum((worth[s] - worth[s - {name}]) / (3 * math.comb(2, len(s) - 1)) for s in subsets if name in s)
        for name in inputs
    ]
    assert result.contributions.query("patient == 'p6'")["log_odds"].tolist() == pytest.approx(expected, abs=1e-4)
    assert result.contributions.query("patient == 'p1'")["input"].tolist() == ["age"]
