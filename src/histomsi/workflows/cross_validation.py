"""Putting patients in folds as the user asked, and collecting their out-of-fold scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from histomsi.analysis.duplicates import Overlap, linked_groups
from histomsi.cohort.folds import TRAINING_ONLY, make_folds, split_folds
from histomsi.cohort.text import listing, value_key
from histomsi.errors import InputError
from histomsi.methods.model import Predictor
from histomsi.methods.validation import Trainer
from histomsi.progress import progress
from histomsi.slides.bags import Bag
from histomsi.workflows import scoring
from histomsi.workflows.patients import Patients

MAX_REPEATS = 100


@dataclass(frozen=True)
class FoldPlan:
    folds: int = 5
    repeats: int = 1
    group: str | None = None
    split: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.repeats <= MAX_REPEATS:
            raise InputError(f"--repeats must be from 1 to {MAX_REPEATS}.")
        if self.seed < 0:
            raise InputError("--seed can't be negative.")
        if self.split and (self.group or self.repeats > 1):
            raise InputError("--split fixes the folds, so it can't be combined with --group or --repeats.")

    @property
    def validates(self) -> bool:
        return bool(self.folds or self.split)

    def describe(self) -> str:
        if self.split:
            return f"Held out as column {self.split} says"
        repeats = f", repeated {self.repeats} times" if self.repeats > 1 else ""
        return f"{self.folds} folds by {self.group or 'patient'}{repeats}" if self.folds else "Not cross-validated"

    def groups(self, patients: Patients, labels: pd.DataFrame, overlaps: Sequence[Overlap] = ()) -> np.ndarray | None:
        """Patients who must stay in one fold: those of a --group, and those whose tissue is the same."""
        names = labels.index.tolist()
        asked = patients.column(self.group, names).map(value_key).to_numpy() if self.group else None
        linked = linked_groups(len(names), overlaps, asked)
        if linked is None or self.split or not self.folds:
            return asked if linked is None else linked
        try:
            make_folds(labels.iloc[:, 0].to_numpy(), self.folds, self.seed, linked.tolist())
        except InputError as error:
            pairs = listing((f"{names[o.first]} and {names[o.second]}" for o in overlaps), quote=False)
            raise InputError(
                f"These patients share tiles, and no {self.folds} folds keep them apart: {pairs}. Remove the copies, "
                "or give --folds 0 to train without cross-validation."
            ) from error
        return linked

    def assign(self, patients: Patients, labels: pd.DataFrame, groups: np.ndarray | None = None) -> list[np.ndarray]:
        """Each patient's fold in each repeat. All targets share the first one's folds."""
        if self.split:
            return [split_folds(patients.column(self.split, labels.index.tolist()))]
        groups = self.groups(patients, labels) if groups is None else groups
        keys = None if groups is None else groups.tolist()
        seeds = range(self.seed, self.seed + self.repeats) if self.folds else []
        return [make_folds(labels.iloc[:, 0].to_numpy(), self.folds, seed, keys) for seed in seeds]

    def final_patients(self, patients: Patients, names: list[str], groups: np.ndarray | None) -> np.ndarray:
        """Whom the saved model learns from: everyone but a fixed split's test patients, and their duplicates."""
        folds = split_folds(patients.column(self.split, names)) if self.split else np.zeros(len(names))
        if set(folds) != {TRAINING_ONLY, 0}:
            return np.ones(len(names), bool)
        return folds != 0 if groups is None else ~np.isin(groups, groups[folds == 0])


@dataclass(frozen=True)
class CrossValidation:
    runs: pd.DataFrame  # a row for each patient and repeat
    regions: pd.DataFrame  # of the first repeat
    targets: list[str]

    @classmethod
    def run(
        cls, trainer: Trainer, plan: FoldPlan, patients: Patients, everyone: Sequence[Bag], labels: pd.DataFrame
    ) -> Self:
        assignments = plan.assign(patients, labels.loc[[bag.patient for bag in trainer.bags]], trainer.groups)
        alone, regions = scoring.single_regions(everyone)
        described = scoring.describe_bags(everyone)
        if not assignments:
            for table in (described, regions):
                table.loc[table["status"] == "ok", "status"] = "not cross-validated"
            return cls(described, regions, [])
        position = {bag.patient: index for index, bag in enumerate(trainer.bags)}
        total = sum(len(np.setdiff1d(folds, [TRAINING_ONLY])) for folds in assignments) * labels.shape[1]

        def scored(table: pd.DataFrame, bags: Sequence[Bag], folds: np.ndarray, heads: dict) -> pd.DataFrame:
            rows = np.array([position.get(bag.patient, -1) for bag in bags])
            fold = pd.Series(np.where(rows >= 0, folds[rows], np.nan))
            for target, by_fold in heads.items():
                parts = []
                for number, predictor in by_fold.items():
                    held = np.flatnonzero(fold == number)
                    part = scoring.score_bags(
                        predictor, [bags[index] for index in held.tolist()], trainer.clinical[rows[held]]
                    )
                    part["image_call"] = part.get("image_score", part["score"]) >= predictor.image.threshold
                    parts.append(part.set_axis(held[part.index]))
                table = scoring.with_target(table, target, pd.concat(parts), labels[target])
            table = table.assign(fold=fold.mask(fold == TRAINING_ONLY).astype("Int64"))
            if TRAINING_ONLY in folds:
                table["in_training"] = (fold == TRAINING_ONLY).astype(int)
                table.loc[(fold == TRAINING_ONLY) & (table["status"] == "ok"), "status"] = "training only"
            return table

        runs = []
        with progress("Cross-validating", total) as advance:
            for repeat, folds in enumerate(assignments):
                heads = {
                    str(target): trainer.fit_folds(str(target), values.loc[list(position)].to_numpy(), folds, advance)
                    for target, values in labels.items()
                }
                runs.append(scored(described, everyone, folds, heads))
                if plan.repeats > 1:
                    runs[-1]["run"] = repeat
                if not repeat:
                    regions = _public(scored(regions, alone, folds, heads))
        return cls(pd.concat(runs, ignore_index=True), regions, list(labels.columns))

    @property
    def predictions(self) -> pd.DataFrame:
        """A row for each patient. Over repeats, it has the mean score, the commoner call and the first fold."""
        table = _public(self.runs.drop_duplicates("patient")).drop(columns="run", errors="ignore")
        means = self.runs.groupby("patient", sort=False).mean(numeric_only=True).set_axis(table.index)
        calls = {
            f"{target}_call": means[f"{target}_call"].astype("Float64").ge(0.5).astype("Int64")
            for target in self.targets
        }
        table = table.assign(**means.filter(table.select_dtypes("floating").columns), **calls)
        return table.drop(columns=[f"{target}_threshold" for target in self.targets if "run" in self.runs])

    @property
    def repeats(self) -> pd.DataFrame | None:
        return _public(self.runs) if "run" in self.runs else None

    def scores(self, names: list[str]) -> pd.DataFrame:
        """Each target's out-of-fold score from the image, in the first repeat."""
        first = self.runs.drop_duplicates("patient").set_index("patient").loc[names]
        return pd.DataFrame({t: first.get(f"{t}_image_score", first[f"{t}_score"]) for t in self.targets}, index=names)

    def support(self, target: str, predictor: Predictor) -> Predictor:
        """The predictor, with its thresholds backed by the first repeat's out-of-fold calls."""
        if not self.targets:
            return predictor
        rows = self.runs.drop_duplicates("patient").dropna(subset=f"{target}_score")
        labels, calls, image_calls = (rows[f"{target}_{name}"].to_numpy(float, na_value=np.nan) for name in _SUPPORT)
        combined = predictor.combined and predictor.combined.supported_by(labels, calls)
        return replace(predictor, image=predictor.image.supported_by(labels, image_calls), combined=combined)


_SUPPORT = ("label", "call", "image_call")


def _public(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=[name for name in table if str(name).endswith("_image_call")])
