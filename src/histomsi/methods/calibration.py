"""From evidence and clinical variables to a probability, its interval and a call."""

from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from histomsi.methods.method import Evidence
from histomsi.stats.calibration import clipped_logit
from histomsi.stats.intervals import Estimate, Z, clopper_pearson
from histomsi.stats.logistic import fit_logistic

# A normal prior of SD 1 on each standardised coefficient, which keeps a small cohort's model modest.
PENALTY = 1.0
# Evidence that seems to point the wrong way is noise. It is flattened, never turned round.
LEAST_SLOPE = 0.05
# SD 0.5 round a slope of 1, when a laboratory's cases adjust a model.
LOCAL_PENALTY = 4.0
MAX_STANDARD_SCORE = 5


class Probabilities(NamedTuple):
    score: np.ndarray
    low: np.ndarray
    high: np.ndarray


class LocalShift(NamedTuple):
    """A straight line from a model's log odds to a laboratory's."""

    slope: float
    intercept: float

    @classmethod
    def fit(cls, scores: np.ndarray, labels: np.ndarray) -> "LocalShift":
        logits = clipped_logit(scores)
        slope = max(1 + fit_logistic(logits, labels, LOCAL_PENALTY, offset=logits)[0], LEAST_SLOPE)
        return cls(slope, fit_logistic(np.empty((len(logits), 0)), labels, offset=slope * logits)[0])

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return expit(self.slope * clipped_logit(scores) + self.intercept)


class Calibration(BaseModel, frozen=True):
    """A logistic model of the image's evidence, then any clinical features, then an intercept."""

    means: list[float]
    scales: list[float]
    coefficients: list[float]
    covariance: list[list[float]]
    threshold: float = 0.5
    # What supports the threshold: positives caught and negatives cleared, among patients held out of the fit.
    caught: int = 0
    positives: int = 0
    cleared: int = 0
    negatives: int = 0
    fitted_prevalence: float | None = None  # of the patients that it was fitted on
    local: bool = False  # set on a laboratory's own cases

    @classmethod
    def fit(cls, evidence: np.ndarray, clinical: np.ndarray, labels: np.ndarray, sensitivity: float) -> Self:
        inputs = np.ma.masked_invalid(np.column_stack([evidence, clinical]).astype(float))
        means, scales = inputs.mean(axis=0).filled(0), inputs.std(axis=0).filled(0)
        # An indicator keeps its 0 and 1, or a rare category would get a huge standard score.
        scales[1:][np.isin(np.nan_to_num(clinical), (0, 1)).all(axis=0)] = 1
        blank = cls(
            means=means.tolist(), scales=np.where(scales > 0, scales, 1).tolist(), coefficients=[], covariance=[]
        )
        design = blank._design(evidence, clinical)
        coefficients = fit_logistic(design[:, :-1], labels, PENALTY)
        if coefficients[0] < LEAST_SLOPE:
            others = fit_logistic(design[:, 1:-1], labels, PENALTY, offset=LEAST_SLOPE * design[:, 0])
            coefficients = np.array([LEAST_SLOPE, *others])
        scores = expit(design @ coefficients)
        return blank._with(coefficients, _covariance(design, scores, PENALTY), scores, labels, sensitivity)

    @classmethod
    def undecided(cls, labels: np.ndarray) -> Self:
        """For a target with too few validation patients. Scores stay near the prevalence, and nobody is cleared."""
        intercept, covariance = clipped_logit(labels.mean()), np.diag([1 / PENALTY, 1 / (len(labels) * labels.var())])
        fitted = {"coefficients": [LEAST_SLOPE, intercept], "covariance": covariance.tolist(), "threshold": 0}
        return cls(means=[0], scales=[1], fitted_prevalence=labels.mean(), **fitted).supported_by(
            labels, np.ones(len(labels))
        )

    def adjusted(self, scores: np.ndarray, labels: np.ndarray, sensitivity: float) -> Self:
        """Refitted on a laboratory's cases, given the scores that this calibration gave them."""
        slope, intercept = shift = LocalShift.fit(scores, labels)
        logits, new_scores = clipped_logit(scores), shift(scores)
        along = np.column_stack([self.coefficients, np.eye(len(self.coefficients))[-1]])
        covariance = (
            along @ _covariance(np.column_stack([logits, np.ones(len(logits))]), new_scores, LOCAL_PENALTY) @ along.T
        )
        if len(self.means) > 1:  # the balance between image and variables is still the training cohort's
            covariance += slope**2 * np.array(self.covariance)
        adjusted = self._with(along @ [slope, intercept], covariance, new_scores, labels, sensitivity)
        return adjusted.model_copy(update={"local": True})

    def supported_by(self, labels: np.ndarray, calls: np.ndarray) -> Self:
        counts = {
            "caught": (calls == 1) & (labels == 1),
            "positives": labels == 1,
            "cleared": (calls == 0) & (labels == 0),
            "negatives": labels == 0,
        }
        return self.model_copy(update={name: int(chosen.sum()) for name, chosen in counts.items()})

    @property
    def sensitivity(self) -> Estimate:
        return clopper_pearson(self.caught, self.positives)

    @property
    def specificity(self) -> Estimate:
        return clopper_pearson(self.cleared, self.negatives)

    @property
    def prevalence(self) -> float:
        return self.fitted_prevalence or self.positives / (self.positives + self.negatives)

    @property
    def slope(self) -> float:
        """Log odds for each unit of evidence."""
        return self.coefficients[0] / self.scales[0]

    def probabilities(self, evidence: Evidence, clinical: np.ndarray | None = None) -> Probabilities:
        design = self._design(evidence.value, np.empty((len(evidence.value), 0)) if clinical is None else clinical)
        logits = design @ self.coefficients
        variance = np.einsum("pi,ij,pj->p", design, self.covariance, design) + self.slope**2 * evidence.variance
        return Probabilities(*(expit(logits + z * np.sqrt(variance)) for z in (0, -Z, Z)))

    def _design(self, evidence: np.ndarray, clinical: np.ndarray) -> np.ndarray:
        """A missing value takes the mean, so that whether it was recorded says nothing."""
        standard = np.nan_to_num(
            (np.column_stack([evidence, clinical])[:, : len(self.means)] - self.means) / self.scales
        )
        standard[:, 1:] = standard[:, 1:].clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return np.column_stack([standard, np.ones(len(standard))])

    def _with(
        self, coefficients: np.ndarray, covariance: np.ndarray, scores: np.ndarray, labels: np.ndarray, aim: float
    ) -> Self:
        # At this plotting position a new positive lies above the threshold with the chance that is aimed at.
        # The margin keeps the patient who sets it above it, once scores are rounded for a file.
        threshold = float(np.quantile(scores[labels == 1], 1 - aim, method="weibull")) * (1 - 1e-4)
        fitted = {"coefficients": coefficients.tolist(), "covariance": covariance.tolist(), "threshold": threshold}
        return self.model_copy(update=fitted | {"fitted_prevalence": float(labels.mean())}).supported_by(
            labels, scores >= threshold
        )


def _covariance(design: np.ndarray, scores: np.ndarray, penalty: float) -> np.ndarray:
    prior = np.diag([*[penalty] * (design.shape[1] - 1), 1e-6])
    return np.linalg.inv((design.T * scores * (1 - scores)) @ design + prior)
