"""A trained model: all that is needed to predict, and its file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ValidationError

from histomsi.arrays import digest, prefixed
from histomsi.cohort.labels import LabelCoding
from histomsi.cohort.variables import ClinicalCoding
from histomsi.errors import InputError
from histomsi.methods.calibration import Calibration
from histomsi.methods.linear import LinearScorer
from histomsi.methods.method import Evidence, Scorer
from histomsi.methods.recipe import Recipe
from histomsi.methods.recognition import FamiliarTissue, KnownPatients
from histomsi.networks.encoders import ENCODERS, WEIGHTS
from histomsi.runtime.model_file import read_model_file, write_model_file
from histomsi.settings import validated

STARTER_MODEL = WEIGHTS / "msi.safetensors"
KIND = "patient model"
SCORERS = {"linear": LinearScorer}


@dataclass(frozen=True)
class Predictor:
    """One target's part of a model."""

    scorer: Scorer
    image: Calibration
    combined: Calibration | None = None  # with the clinical variables

    @property
    def calibrations(self) -> list[Calibration]:
        return [self.image, self.combined] if self.combined else [self.image]

    def predict(self, evidence: Evidence, clinical: np.ndarray) -> dict[str, np.ndarray]:
        """The target's columns of predictions.csv, without its name in front."""
        image = self.image.probabilities(evidence)
        columns = image._asdict() | {"threshold": np.full(len(clinical), self.image.threshold)}
        if self.combined:
            given = ~np.isnan(clinical)
            combined = self.combined.probabilities(evidence, clinical)._asdict()
            # With only some variables, the score lies between the two kinds, so the safer threshold holds.
            safer = min(self.image.threshold, self.combined.threshold)
            combined["threshold"] = np.where(given.all(axis=1), self.combined.threshold, safer)
            columns = {name: np.where(given.any(axis=1), combined[name], columns[name]) for name in columns}
        threshold = columns.pop("threshold")
        columns |= {"call": columns["score"] >= threshold, "threshold": threshold}
        return columns | {"image_score": image.score} if self.combined else columns

    def tile_probabilities(self, features: np.ndarray) -> np.ndarray:
        """The image score of a patient whose tiles were all like this one."""
        return self.image.probabilities(Evidence(self.scorer.score_tiles(features), np.zeros(1))).score


class TargetCard(BaseModel, frozen=True):
    coding: LabelCoding
    positives: int
    negatives: int
    # Cross-validated: value, low and high.
    auroc: tuple[float, float, float] | None = None
    image_auroc: tuple[float, float, float] | None = None


class ModelCard(BaseModel, frozen=True):
    title: str
    about: str = ""
    recipe: Recipe
    encoder_identity: str | None  # None for a model of plain arrays, which can't score pixels
    tissue_filter: str | None = None  # the identity of the filter that shipped when it was trained
    clinical: ClinicalCoding
    targets: dict[str, TargetCard]
    fp32_only: bool = False  # a lower precision moved its scores on the training tiles


@dataclass(frozen=True)
class Model:
    card: ModelCard
    predictors: dict[str, Predictor]
    known: KnownPatients
    familiar: FamiliarTissue

    @property
    def id(self) -> str:
        """A hash of what was fitted, then the stain method and the tissue that is kept."""
        fitted = [(c.coefficients, c.threshold) for p in self.predictors.values() for c in p.calibrations]
        return f"m-{digest(fitted)[:12]} {self.card.recipe.stain} {'+'.join(self.card.recipe.keep)}"

    def with_preprocessing(self, **changes: object) -> "Model":
        """The model on other tiles or another stain, for which no laboratory has calibrated it."""
        recipe = validated(Recipe, self.card.recipe.model_dump() | changes)
        if recipe == self.card.recipe:
            return self
        predictors = {
            target: Predictor(p.scorer, *(part.model_copy(update={"local": False}) for part in p.calibrations))
            for target, p in self.predictors.items()
        }
        return replace(self, card=self.card.model_copy(update={"recipe": recipe}), predictors=predictors)

    def score_shift(self, features: np.ndarray, reference: np.ndarray) -> float:
        """The most that a patient's score could move if these tiles had `features` in place of `reference`."""
        return score_shift(list(self.predictors.values()), features, reference)

    def save(self, path: str | Path) -> None:
        arrays = prefixed("known.", self.known.arrays()) | prefixed("familiar.", vars(self.familiar))
        for index, predictor in enumerate(self.predictors.values()):
            arrays |= prefixed(f"target{index}.", predictor.scorer.arrays())
        description = {"card": self.card.model_dump(mode="json"), "calibrations": self._calibrations()}
        write_model_file(Path(path), KIND, description, arrays)

    @classmethod
    def load(cls, path: str | Path | None = None) -> Self:
        """The model in a file or in a run's folder. With no path, the starter MSI model."""
        path = STARTER_MODEL if path is None else Path(path).expanduser()
        contents = read_model_file(path / "model.safetensors" if path.is_dir() else path, KIND)
        try:
            card = ModelCard(**contents.header["card"])
        except ValidationError as error:
            writer = contents.header["written_by"]
            raise InputError(f"{path} uses a method or setting of histomsi {writer}. Upgrade to open it.") from error
        encoder = ENCODERS.get(card.recipe.encoder)
        if card.encoder_identity and card.encoder_identity != (encoder and encoder.identity):
            raise InputError(f"{path} needs an encoder, {card.recipe.encoder}, that this histomsi lacks. Upgrade it.")
        predictors = {}
        for index, (target, (image, combined)) in enumerate(contents.header["calibrations"].items()):
            scorer = SCORERS[card.recipe.method](**contents.under(f"target{index}."))
            predictors[target] = Predictor(scorer, Calibration(**image), combined and Calibration(**combined))
        return cls(
            card, predictors, KnownPatients(**contents.under("known.")), FamiliarTissue(**contents.under("familiar."))
        )

    def _calibrations(self) -> dict[str, list[dict | None]]:
        return {
            target: [part.model_dump() if part else None for part in (predictor.image, predictor.combined)]
            for target, predictor in self.predictors.items()
        }


def score_shift(predictors: Sequence[Predictor], features: np.ndarray, reference: np.ndarray) -> float:
    # A probability moves by at most a quarter of its log odds.
    return max(
        abs(predictor.scorer.score_bag(features)[0] - predictor.scorer.score_bag(reference)[0]) * calibration.slope / 4
        for predictor in predictors
        for calibration in predictor.calibrations
    )


def gather_evidence(scorer: Scorer, bags: Iterable[np.ndarray]) -> Evidence:
    return Evidence(*np.array([scorer.score_bag(features) for features in bags]).reshape(-1, 2).T)
