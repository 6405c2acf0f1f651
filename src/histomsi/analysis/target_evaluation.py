"""Every figure that is reported for one target."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from histomsi.analysis.subgroups import Group, Spread, averaged, by_subgroup
from histomsi.cohort.vocabulary import may_hold_target
from histomsi.stats.calibration import are_probabilities, brier_score, calibration_slope
from histomsi.stats.confusion import Confusion
from histomsi.stats.intervals import UNDEFINED, Estimate
from histomsi.stats.roc import Comparison, auroc_interval, average_precision, compare_aurocs
from histomsi.stats.thresholds import at_sensitivity, screening_threshold, specificity_at_sensitivity, youden_threshold

MSI_PREVALENCE = 0.15


@dataclass(frozen=True)
class Threshold:
    source: Literal["given", "stored_calls", "scored_patients"]
    value: float = math.nan


@dataclass(frozen=True)
class Prevalence:
    source: Literal["given", "usual", "cohort"]
    value: float


@dataclass(frozen=True)
class Rival:
    """Another score for the same patients: the image's alone, or another model's."""

    patients: int
    auroc: Estimate
    own_auroc: Estimate
    comparison: Comparison


@dataclass(frozen=True)
class TargetEvaluation:
    name: str
    metrics: dict[str, Estimate]
    counts: dict[str, int]
    prevalence: Prevalence
    threshold: Threshold
    confusion: Confusion | None
    screening_threshold: float
    folds: Spread | None
    runs: Spread | None
    subgroups: dict[str, list[Group]]
    rivals: dict[str, Rival]
    patients: pd.DataFrame = field(repr=False)
    """`label`, `score`, `call` and the rivals' scores of each patient who has both a label and a score."""
    cautions: list[str] = field(default_factory=list)


def is_msi(target: str) -> bool:
    return may_hold_target("msi", target)


def evaluate_target(
    name: str,
    rows: pd.DataFrame,
    threshold: float | None,
    prevalence: float | None,
    subgroups: dict[str, pd.Series],
    always_tested: Collection[str],
) -> TargetEvaluation:
    """`rows` has `patient`, `label` and `score`, and may have `call`, `image`, `against`, `fold` and `run`."""
    everyone = averaged(rows)
    labelled = everyone[everyone["label"].notna()]
    patients, used = _with_calls(labelled[labelled["score"].notna()], threshold)
    labels, scores = patients["label"], patients["score"]
    stated = _prevalence(name, labels, prevalence)
    confusion = Confusion.of(labels, patients["call"]) if "call" in patients and len(patients) else None
    exempt = labelled.index.isin(always_tested if is_msi(name) else [])

    def tests_saved(calls: pd.Series) -> Estimate:
        sent = calls.reindex(labelled.index, fill_value=True) | exempt
        return Confusion.of(labelled["label"], sent).called_negative(stated.value)

    has_probabilities = are_probabilities(rows["score"])
    metrics = {
        "auroc": auroc_interval(labels, scores),
        "average_precision": average_precision(labels, scores),
        **(confusion or Confusion(0, 0, 0, 0)).metrics(stated.value),
        "tests_saved": tests_saved(patients["call"]) if confusion else UNDEFINED,
        "specificity_at_95_sensitivity": specificity_at_sensitivity(labels, scores),
        "tests_saved_at_95_sensitivity": at_sensitivity(lambda cut: tests_saved(scores >= cut), labels, scores),
        "brier": brier_score(labels, scores) if has_probabilities else UNDEFINED,
        "calibration_slope": calibration_slope(labels, scores) if has_probabilities else UNDEFINED,
    }
    folds, runs = _folds_and_runs(rows.dropna(subset=["label", "score"]))
    metrics |= {f"auroc_{kind}_mean": spread.mean for kind, spread in (("fold", folds), ("run", runs)) if spread}
    rivals = {kind: _rival(patients, kind) for kind in ("image", "against") if kind in patients}
    for kind, rival in rivals.items():
        metrics |= {f"auroc_{kind}": rival.auroc, f"auroc_minus_{kind}": rival.comparison.difference}
    counts = {
        "patients": len(patients),
        "positives": int((labels == 1).sum()),
        "negatives": int((labels == 0).sum()),
        "without_label": len(everyone) - len(labelled),
        "without_score": len(labelled) - len(patients),
        "always_tested": int(exempt.sum()),
    }
    groups = {column: by_subgroup(patients, values) for column, values in subgroups.items()}
    cut = screening_threshold(labels, scores)
    return TargetEvaluation(name, metrics, counts, stated, used, confusion, cut, folds, runs, groups, rivals, patients)


def _with_calls(patients: pd.DataFrame, threshold: float | None) -> tuple[pd.DataFrame, Threshold]:
    if threshold is not None:
        used = Threshold("given", threshold)
    elif "call" in patients and patients["call"].notna().all():
        # Where a patient's runs or slides split evenly, testing is the safe call.
        return patients.assign(call=patients["call"] >= 0.5), Threshold("stored_calls")
    else:
        used = Threshold("scored_patients", youden_threshold(patients["label"], patients["score"]))
    if math.isnan(used.value):
        return patients.drop(columns="call", errors="ignore"), used
    return patients.assign(call=patients["score"] >= used.value), used


def _prevalence(target: str, labels: pd.Series, given: float | None) -> Prevalence:
    if given is not None:
        return Prevalence("given", given)
    return Prevalence("usual", MSI_PREVALENCE) if is_msi(target) else Prevalence("cohort", float(labels.mean()))


def _folds_and_runs(rows: pd.DataFrame) -> tuple[Spread | None, Spread | None]:
    runs = Spread.over(rows, ["run"]) if "run" in rows else None
    if "fold" not in rows:
        return None, runs
    # Runs that share their folds are averaged within each, as IDaRS reports them.
    folds_change = runs is not None and rows.groupby("patient")["fold"].nunique().max() > 1
    return Spread.over(rows, ["run", "fold"] if folds_change else ["fold"]), runs


def _rival(patients: pd.DataFrame, column: str) -> Rival:
    labels, own, other = patients.loc[np.isfinite(patients[column]), ["label", "score", column]].to_numpy().T
    comparison = compare_aurocs(labels, own, other)
    return Rival(len(labels), auroc_interval(labels, other), auroc_interval(labels, own), comparison)
