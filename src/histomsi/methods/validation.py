"""Fitting and cross-validating by patient. Whatever is fitted or chosen sees only that fold's training patients."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from histomsi.cohort.folds import TRAINING_ONLY, make_folds
from histomsi.errors import InputError
from histomsi.methods.calibration import Calibration
from histomsi.methods.linear import LinearMethod
from histomsi.methods.method import Method
from histomsi.methods.model import Predictor
from histomsi.methods.recipe import Recipe
from histomsi.slides.bags import Bag

METHODS = {"linear": LinearMethod}
FEWEST_PER_CLASS = 2


@dataclass(frozen=True)
class Trainer:
    recipe: Recipe
    bags: Sequence[Bag]
    method: Method
    clinical: np.ndarray  # patients × features; no columns without clinical variables
    groups: np.ndarray | None  # patients of a group are held out together
    seed: int

    @classmethod
    def of(
        cls, recipe: Recipe, bags: Sequence[Bag], clinical: np.ndarray, groups: np.ndarray | None, seed: int
    ) -> "Trainer":
        return cls(recipe, bags, METHODS[recipe.method](recipe, bags), clinical, groups, seed)

    def fit(self, target: str, labels: np.ndarray, allowed: np.ndarray | bool = True) -> Predictor:
        """Learn from the labelled patients among those that are `allowed`."""
        patients = np.flatnonzero(allowed & ~np.isnan(labels))
        labels = labels[patients]
        require_both_classes(target, labels)
        splits = [self._inner_folds(patients, labels, repeat) for repeat in range(self.recipe.inner_repeats)]
        scorer, evidence = self.method.fit(patients, labels, splits)
        clinical, aim = self.clinical[patients], self.recipe.sensitivity
        combined = Calibration.fit(evidence, clinical, labels, aim) if clinical.shape[1] else None
        return Predictor(scorer, Calibration.fit(evidence, clinical[:, :0], labels, aim), combined)

    def fit_folds(
        self, target: str, labels: np.ndarray, folds: np.ndarray, advance: Callable[[float], None]
    ) -> dict[int, Predictor]:
        """For each fold, a predictor that has seen neither its patients nor any of their groups."""
        predictors = {}
        for fold in np.setdiff1d(folds, [TRAINING_ONLY]).tolist():
            held_out = folds == fold if self.groups is None else np.isin(self.groups, self.groups[folds == fold])
            predictors[fold] = self.fit(target, labels, ~held_out)
            advance(1)
        return predictors

    def _inner_folds(self, patients: np.ndarray, labels: np.ndarray, repeat: int) -> np.ndarray:
        count = int(min(self.recipe.inner_folds, labels.sum(), (1 - labels).sum()))
        seed = self.seed * 1000 + 1 + repeat
        if self.groups is not None:
            groups = self.groups[patients].tolist()
            # Too few groups for inner folds can only miscalibrate. The reported folds still keep them whole.
            with suppress(InputError):
                return make_folds(labels, min(count, len(set(groups))), seed, groups)
        return make_folds(labels, count, seed)


def require_both_classes(target: str, labels: np.ndarray) -> None:
    positives, negatives = int(np.sum(labels == 1)), int(np.sum(labels == 0))
    if min(positives, negatives) < FEWEST_PER_CLASS:
        raise InputError(
            f"Learning {target} needs {FEWEST_PER_CLASS} patients of each class, also with any fold held out. "
            f"It has {positives} positive and {negatives} negative with usable images. Add patients."
        )
