"""Coverage of every reported interval on simulated cohorts. Run this file for the table in docs/evaluate.md."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from histomsi.stats.calibration import brier_score, calibration_slope
from histomsi.stats.confusion import Confusion
from histomsi.stats.roc import auroc_interval, average_precision, compare_aurocs, mean_auroc
from histomsi.stats.thresholds import at_sensitivity, specificity_at_sensitivity

GRID = np.linspace(-25, 25, 50_001)
SENSITIVITY = 0.85
STATED_PREVALENCE = 0.15
CORRELATION = 0.7


@dataclass(frozen=True)
class Population:
    """Negatives are standard normal; positives are shifted, and `spread` times as wide."""

    auroc: float
    prevalence: float
    spread: float = 1.0

    @cached_property
    def shift(self):
        return ndtri(self.auroc) * np.hypot(1, self.spread)

    def threshold(self, sensitivity):
        return self.shift - self.spread * ndtri(sensitivity)

    def probability(self, scores):
        return expit(logit(self.prevalence) + self.shift * scores - self.shift**2 / 2)

    def truth(self):
        sensitivity, specificity, stated = SENSITIVITY, ndtr(self.threshold(SENSITIVITY)), STATED_PREVALENCE
        positives = self.prevalence * ndtr((self.shift - GRID) / self.spread)
        negatives = (1 - self.prevalence) * ndtr(-GRID)
        positive_mass, negative_mass = -np.gradient(positives), -np.gradient(negatives)
        called_negative = stated * (1 - sensitivity) + (1 - stated) * specificity
        truth = {
            "auroc": self.auroc,
            "auroc_fold_mean": self.auroc,
            "auroc_difference": self.auroc - ndtr(0.8 * ndtri(self.auroc)),
            "average_precision": positive_mass @ (positives / (positives + negatives)) / self.prevalence,
            "brier": positive_mass @ (1 - self.probability(GRID)) ** 2 + negative_mass @ self.probability(GRID) ** 2,
            "specificity_at_95_sensitivity": ndtr(self.threshold(0.95)),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "fnr": 1 - sensitivity,
            "fpr": 1 - specificity,
            "balanced_accuracy": (sensitivity + specificity) / 2,
            "accuracy": stated * sensitivity + (1 - stated) * specificity,
            "ppv": stated * sensitivity / (1 - called_negative),
            "npv": (1 - stated) * specificity / called_negative,
            "tests_saved": called_negative,
            "tests_saved_at_95_sensitivity": stated * 0.05 + (1 - stated) * ndtr(self.threshold(0.95)),
        }
        # The probabilities are only the true ones when both classes are equally wide.
        return truth | ({"calibration_slope": 1.0} if self.spread == 1 else {})

    def estimates(self, patients, random):
        labels = random.random(patients) < self.prevalence
        noise, fresh = random.normal(size=(2, patients)) * np.where(labels, self.spread, 1)
        scores = noise + self.shift * labels
        weaker = CORRELATION * noise + np.sqrt(1 - CORRELATION**2) * fresh + 0.8 * self.shift * labels
        confusion = Confusion.of(labels, scores >= self.threshold(SENSITIVITY))
        folds = [auroc_interval(labels[start::5], scores[start::5]) for start in range(5)]

        def tests_saved(threshold):
            return Confusion.of(labels, scores >= threshold).called_negative(STATED_PREVALENCE)

        return confusion.metrics(STATED_PREVALENCE) | {
            "auroc": auroc_interval(labels, scores),
            "auroc_difference": compare_aurocs(labels, scores, weaker).difference,
            "average_precision": average_precision(labels, scores),
            "brier": brier_score(labels, self.probability(scores)),
            "calibration_slope": calibration_slope(labels, self.probability(scores)),
            "specificity_at_95_sensitivity": specificity_at_sensitivity(labels, scores),
            "tests_saved": tests_saved(self.threshold(SENSITIVITY)),
            "tests_saved_at_95_sensitivity": at_sensitivity(tests_saved, labels, scores),
            "auroc_fold_mean": mean_auroc([fold for fold in folds if fold.defined]),
        }


def coverage(population, patients, cohorts):
    """For each metric, the share of cohorts whose interval is undefined or holds the truth."""
    random, truth = np.random.default_rng(0), population.truth()
    missed = dict.fromkeys(truth, 0)
    for _ in range(cohorts):
        estimates = population.estimates(patients, random)
        for name, value in truth.items():
            missed[name] += bool(value < estimates[name].low or value > estimates[name].high)
    return {name: 1 - count / cohorts for name, count in missed.items()}


if __name__ == "__main__":
    results = defaultdict(list)
    designs = [(30, 0.15), (30, 0.5), (100, 0.05), (100, 0.15), (100, 0.9), (500, 0.02), (500, 0.12), (500, 0.5)]
    for (patients, prevalence), auroc, spread in itertools.product(designs, (0.6, 0.85, 0.98), (1, 2)):
        for name, share in coverage(Population(auroc, prevalence, spread), patients, 2000).items():
            results[name].append((share, patients, prevalence, auroc, spread))
    for name, rows in results.items():
        print(f"{name:30} median {np.median([row[0] for row in rows]):.3f}  lowest", min(rows))
