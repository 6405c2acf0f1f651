"""What positive and negative calls achieve."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from histomsi.stats.intervals import UNDEFINED, Estimate, clopper_pearson, mean_share, mercaldo

# The paper's accuracy interval treats the cohort as a sample at the stated prevalence. Past these limits it isn't one.
LARGEST_PREVALENCE_GAP = 0.05
LARGEST_VARIANCE_RATIO = 1.1


@dataclass(frozen=True)
class Confusion:
    true_positives: int
    positives: int
    true_negatives: int
    negatives: int

    @classmethod
    def of(cls, labels: ArrayLike, calls: ArrayLike) -> "Confusion":
        positive, called = np.asarray(labels) == 1, np.asarray(calls) == 1
        counts = (positive & called, positive, ~positive & ~called, ~positive)
        return cls(*(int(count.sum()) for count in counts))

    @property
    def false_negatives(self) -> int:
        return self.positives - self.true_positives

    @property
    def false_positives(self) -> int:
        return self.negatives - self.true_negatives

    @property
    def sensitivity(self) -> Estimate:
        return clopper_pearson(self.true_positives, self.positives)

    @property
    def specificity(self) -> Estimate:
        return clopper_pearson(self.true_negatives, self.negatives)

    def ppv(self, prevalence: float) -> Estimate:
        return mercaldo(self.true_positives, self.positives, self.false_positives, self.negatives, prevalence)

    def npv(self, prevalence: float) -> Estimate:
        return mercaldo(self.true_negatives, self.negatives, self.false_negatives, self.positives, 1 - prevalence)

    def stratified_accuracy(self, prevalence: float) -> Estimate:
        return mean_share([self.sensitivity, self.specificity], [prevalence, 1 - prevalence])

    def accuracy(self, prevalence: float) -> Estimate:
        """Clopper-Pearson on accuracy × N as in xDEEP-MSI, or the stratified interval where that is too narrow."""
        if not (self.positives and self.negatives):
            return UNDEFINED
        stratified = self.stratified_accuracy(prevalence)
        if not self._resembles(prevalence):
            return stratified
        total = self.positives + self.negatives
        return clopper_pearson(stratified.value * total, total)

    def called_negative(self, prevalence: float) -> Estimate:
        return mean_share([self.sensitivity.complement(), self.specificity], [prevalence, 1 - prevalence])

    def metrics(self, prevalence: float) -> dict[str, Estimate]:
        return {
            "sensitivity": self.sensitivity,
            "specificity": self.specificity,
            "fpr": self.specificity.complement(),
            "fnr": self.sensitivity.complement(),
            "balanced_accuracy": self.stratified_accuracy(0.5),
            "ppv": self.ppv(prevalence),
            "npv": self.npv(prevalence),
            "accuracy": self.accuracy(prevalence),
        }

    def _resembles(self, prevalence: float) -> bool:
        sizes = np.array([self.positives, self.negatives])
        weights = np.array([prevalence, 1 - prevalence])
        # Smoothed, since a class without errors would otherwise seem to add no variance.
        rates = (np.array([self.true_positives, self.true_negatives]) + 0.5) / (sizes + 1)
        stratified_variance = weights**2 @ (rates * (1 - rates) / sizes)
        binomial_variance = (weights @ rates) * (1 - weights @ rates) / sizes.sum()
        return bool(
            abs(self.positives / sizes.sum() - prevalence) <= LARGEST_PREVALENCE_GAP
            and stratified_variance <= LARGEST_VARIANCE_RATIO * binomial_variance
        )
