"""`histomsi predict`: from slides to scores and a report."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from histomsi.analysis.duplicates import duplicate_finding, shared_tiles
from histomsi.analysis.evaluation import Evaluation
from histomsi.analysis.subgroups import always_tested
from histomsi.arrays import Arrays
from histomsi.cohort.tables import TableSource
from histomsi.errors import InputError
from histomsi.methods.model import Model
from histomsi.methods.recognition import REMEMBERED_TILES
from histomsi.networks.tissue_filter import TissueHead
from histomsi.reports.geojson import geojson_path, is_others_geojson
from histomsi.reports.prediction import write_prediction_report
from histomsi.slides.bags import Bag, RegionTiles
from histomsi.workflows import scoring
from histomsi.workflows.output import FINGERPRINTS, claim_folder, refuse_to_overwrite
from histomsi.workflows.patients import CohortOptions, Patients, slide_options
from histomsi.workflows.record import RunRecord
from histomsi.workflows.slide_run import Inputs, SlideRun, asked_preprocessing, input_list


@dataclass(frozen=True)
class Prediction:
    predictions: pd.DataFrame
    regions: pd.DataFrame
    evaluation: Evaluation | None  # where there are labels for patients that the model hasn't seen
    report: Path
    record: RunRecord


def predict(
    inputs: Inputs,
    out: str | Path,
    *,
    model: str | Path | Model | None = None,
    clinical: TableSource | None = None,
    all_tiles: bool = False,
    **options: Unpack[CohortOptions],
) -> Prediction:
    """Score each patient with `model`, or with the starter MSI model. `all_tiles` is always in effect."""
    settings = {"model": model, "clinical": clinical, "all_tiles": all_tiles, **options}
    record = RunRecord("predict", settings, input_list(inputs))
    with record.stage("read"):
        trained = model if isinstance(model, Model) else Model.load(model)
        loaded = trained.with_preprocessing(**asked_preprocessing(options))
        folder = claim_folder(out, "predict")
        run = SlideRun(inputs, folder, slide_options(options), record)
        refuse_to_overwrite(filter(is_others_geojson, (geojson_path(folder, r.name) for r in run.regions if r.path)))
        patients = Patients.join(run.regions, clinical, options, record)
        encoded = loaded.card.clinical.encode(patients.table, patients.names)
        record.note(*encoded.notes)
        labels = _labels(loaded, patients)
    with record.stage("features"):
        results = scoring.features_for(loaded, run)
    run.account(results)
    if not record.counts["regions_read"] and (folder / "predictions.csv").exists():
        first = results[0]
        raise InputError(f"No input could be read, so the earlier results stay. {first.region.name}: {first.error}")
    record.note(*_departures(trained, loaded, results))

    with record.stage("score"):
        bags = patients.bags(results)
        predictions, regions = _tables(loaded, bags, encoded.values, labels)
        unseen = predictions[(predictions["in_training"] == 0) & (predictions["status"] == "ok")]
        evaluated = [target for target in labels if unseen[f"{target}_label"].nunique() == 2]
        evaluation = scoring.evaluate_scores(predictions, evaluated, patients) if evaluated else None
    record.counts |= {"patients": len(bags), "in_training": int(predictions["in_training"].sum())}
    if overlaps := shared_tiles(bags):
        record.note(duplicate_finding(bags, overlaps).message)
    record.write(folder)
    with record.stage("report"):
        scoring.write_scores(predictions, folder / "predictions.csv")
        scoring.write_scores(regions, folder / "regions.csv")
        # Lets `calibrate` make a model that recognises the cases it was calibrated on.
        prints = {str(index): bag.fingerprints(REMEMBERED_TILES) for index, bag in enumerate(bags)}
        Arrays(prints, {"patients": patients.names}).save(folder / FINGERPRINTS)
        exempt = always_tested(patients.table, patients.names) if patients.table else []
        write_prediction_report(folder, loaded, bags, predictions, encoded.shown, exempt, evaluation, record.messages())
    record.write(folder)
    return Prediction(predictions, regions, evaluation, folder / "report.html", record)


def _departures(trained: Model, used: Model, results: list[RegionTiles]) -> Iterator[str]:
    own, recipe = trained.card.recipe, used.card.recipe
    if recipe.stain != own.stain:
        yield f"The model was trained with --stain {own.stain}, so its calibration may not hold."
    if recipe.keep != own.keep and any(tiles.layout.geometry for tiles in results):
        yield f"The model was trained on {', '.join(own.keep)} tiles. Other tissue is scored as if it were that."
    is_filtered = recipe.filters and any(tiles.tissue is not None for tiles in results)
    if is_filtered and trained.card.tissue_filter != TissueHead.load().identity:
        yield "The tissue filter has changed since this model was trained. Check its calibration on your own cases."


def _labels(model: Model, patients: Patients) -> dict[str, pd.Series]:
    labels = {}
    for target, card in model.card.targets.items():
        if patients.table and patients.table.has(target):
            try:
                labels[target] = patients.labels(target, card.coding)[0]
            except InputError as error:  # scores don't need labels
                patients.record.note(f"The labels for {target!r} were left out. {error}")
    return labels


def _tables(
    model: Model, bags: list[Bag], clinical: np.ndarray, labels: dict[str, pd.Series]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    predictions = scoring.describe_bags(bags)
    alone, regions = scoring.single_regions(bags)
    of_region = np.repeat(np.arange(len(bags)), [len(bag.regions) for bag in bags])
    for target, predictor in model.predictors.items():
        scores = scoring.score_bags(predictor, bags, clinical)
        predictions = scoring.with_target(predictions, target, scores, labels.get(target))
        scores = scoring.score_bags(predictor, alone, clinical[of_region])
        regions = scoring.with_target(regions, target, scores, labels.get(target))
    known = np.array([bag in model.known for bag in bags], int)
    return (
        predictions.assign(in_training=known, model=model.id),
        regions.assign(in_training=known[of_region], model=model.id),
    )
