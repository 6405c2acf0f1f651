import numpy as np
import pandas as pd
import pytest
from scipy import stats

from histomsi.analysis import composition
from histomsi.analysis.composition import TIL, TYPES, Tally, compare_classes, patient_composition, til_abundance
from histomsi.stats.two_groups import holm, welch


def cohort(seed, lymphocytes=1.0, patients=30, tiles=10):
    """Synthetic counts. Patients differ far more than their tiles do, so a test on tiles would be fooled."""
    rng = np.random.default_rng(seed)
    labels = pd.Series(np.arange(patients) % 3 == 0, [f"p{number}" for number in range(patients)], float)
    means = np.array([300, 30, 60, 150, 5]) * rng.lognormal(0, 0.4, (patients, 5))
    means[labels == 1, 2] *= lymphocytes
    table = pd.DataFrame(rng.poisson(means.repeat(tiles, axis=0)), columns=TYPES)
    extras = {"n_nuclei": table.sum(axis=1), TIL: table["inflammatory"] / table.sum(axis=1)}
    return table.assign(patient=labels.index.repeat(tiles), area_mm2=0.0655, **extras), labels


def test_til_abundance_worked_out_on_paper():
    # Shares: t = 1/2, 3/4, 0 and l = 1/2, 1/4, 1; the empty window is dropped.
    colocalisation = 2 * (1 / 4 + 3 / 16) / (1 / 4 + 9 / 16 + 1 / 4 + 1 / 16 + 1)
    found = til_abundance(np.array([5, 30, 0, 0]), np.array([5, 10, 7, 0]))
    assert found == pytest.approx(colocalisation / 2 * 1.75 / 1.25)


def test_lymphocytes_count_as_infiltrating_only_among_tumour():
    def score(lymphocytes_x, tumour_type=0, tumour=20):
        tally = Tally(np.array([256.0, 256.0]))
        tally.add(np.full((tumour, 2), 40.0), np.full(tumour, tumour_type))
        tally.add(np.full((20, 2), [lymphocytes_x, 40.0]), np.full(20, 2))
        return tally.row()[TIL]

    assert (score(40), score(40, tumour_type=1), score(200)) == (0.5, 0.5, 0)
    assert np.isnan([score(40, tumour_type=3), score(40, tumour=2)]).all()


def test_a_patient_without_cells_has_no_shares():
    blank = {"patient": "a"} | Tally(np.array([256.0, 256.0])).row()
    row = patient_composition(pd.DataFrame([blank])).loc["a"]
    assert row["n_nuclei"] == 0 and row[["inflammatory_share", TIL]].isna().all()


def test_welch_and_holm_match_references():
    first, second = np.random.default_rng(0).normal([[11], [10]], [[3], [1]], (2, 12))
    found, reference = welch(first, second[:7]), stats.ttest_ind(first, second[:7], equal_var=False)
    assert (found.p, found.difference.low, found.difference.high) == pytest.approx(
        (reference.pvalue, *reference.confidence_interval())
    )
    assert np.isnan(welch(np.zeros(5), np.zeros(5)).p)
    assert holm([0.04, np.nan, 0.01, 0.03]) == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)


def test_more_lymphocytes_in_one_class_are_found():
    found = compare_classes(*cohort(0, lymphocytes=3))
    assert found.differing == {"inflammatory": True}
    assert len(found.weights) == 100 and found.weights.mean().idxmax() == "inflammatory"
    assert found.weight("inflammatory").low > 0 and found.til.difference.low > 0


def test_false_alarms_stay_near_five_percent(monkeypatch):
    monkeypatch.setattr(composition, "BOOTSTRAPS", 0)
    results = [compare_classes(*cohort(seed, tiles=4)) for seed in range(100)]
    assert sum(bool(found.differing) for found in results) <= 10
    assert sum(found.til.p < 0.05 for found in results) <= 10


def test_the_bootstrap_draws_patients_so_more_tiles_give_no_false_certainty():
    tiles, labels = cohort(1, tiles=1)
    once, repeated = (compare_classes(table, labels).weights for table in (tiles, pd.concat([tiles] * 10)))
    assert np.allclose(once, repeated, atol=0.01)


def test_too_few_patients_are_not_compared():
    assert compare_classes(*cohort(0, patients=12)) is None
