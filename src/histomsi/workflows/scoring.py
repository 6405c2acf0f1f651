"""Scoring bags with a model, and the tables of scores that `predict` and `train` write."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from histomsi.analysis.evaluation import Evaluation, evaluate_predictions
from histomsi.analysis.subgroups import always_tested
from histomsi.cohort.tables import write_table
from histomsi.cohort.variables import known_variables
from histomsi.errors import RegionError
from histomsi.methods.model import Model, Predictor, gather_evidence
from histomsi.slides.bags import Bag, RegionTiles
from histomsi.slides.extraction import Extractor
from histomsi.workflows.patients import Patients
from histomsi.workflows.slide_run import SlideRun

DIGITS = 7


def features_for(model: Model, run: SlideRun) -> list[RegionTiles]:
    """Every region, prepared as the model's own were, and refused if it is unlike them."""

    def select(extractor: Extractor, tiles: RegionTiles) -> None:
        if tiles.has_pixels and model.card.encoder_identity is None:
            raise RegionError("pixels, but the model was trained on arrays of features", "Give such features")
        extractor.select(tiles)

    def embed(extractor: Extractor, tiles: RegionTiles) -> None:
        extractor.embed(tiles)
        model.familiar.require_familiar(tiles.features())

    extractor = run.extractor(model.card.recipe, score_shift=model.score_shift, fp32=model.card.fp32_only, scoring=True)
    return run.work(extractor, [select, embed], run.regions)


def describe_bags(bags: Sequence[Bag]) -> pd.DataFrame:
    rows = [(bag.patient, bag.status, bag.n_tiles) for bag in bags]
    return pd.DataFrame(rows, columns=["patient", "status", "n_tiles"])


def single_regions(bags: Sequence[Bag]) -> tuple[list[Bag], pd.DataFrame]:
    """A bag for each region, and the start of its row in regions.csv."""
    alone = [Bag(bag.patient, [tiles]) for bag in bags for tiles in bag.regions]
    table = describe_bags(alone)
    table.insert(0, "region", [bag.regions[0].region.name for bag in alone])
    geometries = [bag.regions[0].layout.geometry for bag in alone]
    for column in ("tissue_mm2", "inked_share"):
        table[column] = [round(getattr(geometry, column), 3) if geometry else np.nan for geometry in geometries]
    return alone, table


def score_bags(predictor: Predictor, bags: Sequence[Bag], clinical: np.ndarray) -> pd.DataFrame:
    """The usable bags' columns, indexed by position."""
    usable = [index for index, bag in enumerate(bags) if bag.usable]
    evidence = gather_evidence(predictor.scorer, (bags[index].features() for index in usable))
    return pd.DataFrame(predictor.predict(evidence, clinical[usable]), index=usable)


def with_target(table: pd.DataFrame, target: str, scores: pd.DataFrame, labels: pd.Series | None) -> pd.DataFrame:
    columns = scores.astype({"call": "Int64"}).reindex(table.index)
    if labels is not None:
        columns["label"] = table["patient"].map(labels).astype("Int64")
    return table.join(columns.add_prefix(f"{target}_"))


def write_scores(table: pd.DataFrame, path: Path) -> None:
    floats = table.select_dtypes("floating")
    write_table(table.assign(**{name: floats[name].map(lambda x: float(f"{x:.{DIGITS}g}")) for name in floats}), path)


def evaluate_scores(predictions: pd.DataFrame, targets: Sequence[str], patients: Patients) -> Evaluation:
    names = predictions["patient"].unique().tolist()
    exempt = always_tested(patients.table, names) if patients.table else []
    subgroups = known_variables(patients.table, names)
    return evaluate_predictions(predictions, targets, subgroups=subgroups, always_tested=exempt)
