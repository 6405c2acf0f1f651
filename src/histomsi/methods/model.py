"""A trained model: all that is needed to predict, and its file."""

from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, SerializeAsAny, ValidationError

from histomsi.arrays import digest, prefixed
from histomsi.cohort.labels import LabelCoding
from histomsi.cohort.variables import ClinicalCoding
from histomsi.errors import InputError
from histomsi.methods.calibration import Calibration
from histomsi.methods.predictor import Panel, Predictor
from histomsi.methods.recipe import Recipe
from histomsi.methods.recipe_files import changed, parse_recipe
from histomsi.methods.recognition import FamiliarTissue, KnownPatients
from histomsi.networks.encoders import WEIGHTS, knows_encoder, require_same_encoder
from histomsi.networks.tuned import tuned_network
from histomsi.runtime.model_file import read_model_file, write_model_file
from histomsi.runtime.network import Network

STARTER_MODEL = WEIGHTS / "msi.safetensors"
KIND = "patient model"


class TargetCard(BaseModel, frozen=True):
    coding: LabelCoding
    positives: int
    negatives: int
    # Cross-validated: value, low and high.
    auroc: tuple[float, float, float] | None = None
    image_auroc: tuple[float, float, float] | None = None
    clinical_auroc: tuple[float, float, float] | None = None


class ModelCard(BaseModel, frozen=True):
    title: str
    about: str = ""
    recipe: Annotated[SerializeAsAny[Recipe], BeforeValidator(lambda r: parse_recipe(r) if isinstance(r, dict) else r)]
    recipe_name: str = ""
    paper: str = ""
    departures: dict[str, tuple[Any, Any]] = {}  # settings that differ from the paper's: its value, and this model's
    encoder_identity: str | None  # None for a model of others' features or of no images, which can't score pixels
    tissue_filter: str | None = None  # the identity of the filter that shipped when it was trained
    clinical: ClinicalCoding
    targets: dict[str, TargetCard]
    fp32_only: bool = False  # a lower precision moved its scores on the training tiles


@dataclass(frozen=True)
class Model(Panel):
    card: ModelCard
    known: KnownPatients
    familiar: FamiliarTissue

    @property
    def id(self) -> str:
        """A hash of what was fitted, then the stain method and the tissue that is kept."""
        fitted = [(c.coefficients, c.threshold) for p in self.predictors.values() for c in p.calibrations]
        return f"m-{digest(fitted)[:12]} {self.card.recipe.stain} {'+'.join(self.card.recipe.keep)}"

    def network(self) -> Network:
        require_same_encoder(self.card.recipe.encoder, self.card.encoder_identity)
        return tuned_network(self.card.recipe.encoder, self.tunings)

    def with_preprocessing(self, **changes: object) -> "Model":
        """The model on other tiles or another stain, for which no laboratory has calibrated it."""
        recipe = changed(self.card.recipe, **changes)
        if recipe == self.card.recipe:
            return self
        predictors = {
            target: Predictor(*(part and part.model_copy(update={"local": False}) for part in vars(predictor).values()))
            for target, predictor in self.predictors.items()
        }
        return replace(self, card=self.card.model_copy(update={"recipe": recipe}), predictors=predictors)

    def save(self, path: str | Path) -> None:
        arrays = prefixed("known.", self.known.arrays()) | prefixed("familiar.", vars(self.familiar))
        for number, scorer in enumerate(self.scorers):
            arrays |= prefixed(f"target{number}.", scorer.arrays())
        for number, tuned in enumerate(self.tunings):
            arrays |= prefixed(f"encoder{number}.", tuned)
        calibrations = {
            target: [part and part.model_dump() for part in vars(predictor).values()]
            for target, predictor in self.predictors.items()
        }
        write_model_file(
            Path(path), KIND, {"card": self.card.model_dump(mode="json"), "calibrations": calibrations}, arrays
        )

    @classmethod
    def load(cls, path: str | Path | None = None) -> Self:
        """The model in a file or in a run's folder. With no path, the starter MSI model."""
        path = STARTER_MODEL if path is None else Path(path).expanduser()
        contents = read_model_file(path / "model.safetensors" if path.is_dir() else path, KIND)
        try:
            card = ModelCard(**contents.header["card"])
        except (ValidationError, InputError) as error:
            writer = contents.header["written_by"]
            raise InputError(f"{path} uses a method or setting of histomsi {writer}. Upgrade to open it.") from error
        if card.encoder_identity and not knows_encoder(card.recipe.encoder, card.encoder_identity):
            raise InputError(f"{path} needs an encoder, {card.recipe.encoder}, that this histomsi lacks. Upgrade it.")
        scorer = resolve_name(card.recipe.scored_by)
        return cls(
            [scorer.from_arrays(card.recipe, arrays) for arrays in contents.numbered("target")],
            [*contents.numbered("encoder")],
            {
                target: Predictor(*(part and Calibration(**part) for part in parts))
                for target, parts in contents.header["calibrations"].items()
            },
            card,
            KnownPatients(**contents.under("known.")),
            FamiliarTissue(**contents.under("familiar.")),
        )
