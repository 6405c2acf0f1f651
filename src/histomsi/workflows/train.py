"""`histomsi train`: cross-validate a recipe by patient, and fit the final model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from histomsi.analysis.audit import audit_cohort
from histomsi.analysis.duplicates import shared_tiles
from histomsi.analysis.evaluation import Evaluation
from histomsi.analysis.findings import Finding
from histomsi.cohort.labels import LabelCoding
from histomsi.cohort.tables import TableSource
from histomsi.cohort.text import listing
from histomsi.cohort.variables import ClinicalCoding
from histomsi.methods.model import Model, ModelCard, Predictor, TargetCard
from histomsi.methods.recipe import Recipe, load_recipe
from histomsi.methods.recognition import FamiliarTissue, KnownPatients
from histomsi.methods.validation import Trainer
from histomsi.networks.encoders import find_encoder
from histomsi.networks.tissue_filter import TissueHead
from histomsi.progress import progress
from histomsi.reports.training import write_training_report
from histomsi.settings import several
from histomsi.slides.bags import Bag
from histomsi.workflows import scoring
from histomsi.workflows.cross_validation import CrossValidation, FoldPlan
from histomsi.workflows.output import claim_folder
from histomsi.workflows.patients import CohortOptions, Patients, slide_options
from histomsi.workflows.record import RunRecord
from histomsi.workflows.slide_run import Inputs, SlideRun, asked_preprocessing, input_list
from histomsi.workflows.training_features import audited_columns, labelled_patients, training_bags


@dataclass(frozen=True)
class Training:
    model: Model
    predictions: pd.DataFrame  # out of fold
    regions: pd.DataFrame
    evaluation: Evaluation | None  # None without cross-validation
    findings: list[Finding]
    report: Path
    record: RunRecord


def train(
    inputs: Inputs,
    out: str | Path,
    *,
    clinical: TableSource,
    target: str | Sequence[str],
    recipe: str | Path = "linear",
    settings: Mapping[str, Any] | None = None,
    use: str | Sequence[str] = (),
    bias: str | Sequence[str] = (),
    folds: int = 5,
    repeats: int = 1,
    group: str | None = None,
    split: str | None = None,
    seed: int = 0,
    title: str | None = None,
    about: str = "",
    **options: Unpack[CohortOptions],
) -> Training:
    """Train a model for each `target` column. `settings` change the recipe; `use` names the clinical inputs.

    The model's `title` and what it says `about` itself head every report that it makes.
    """
    arguments = {name: value for name, value in locals().items() if name not in {"inputs", "options"}}
    record = RunRecord("train", arguments | dict(options), input_list(inputs))
    with record.stage("read"):
        chosen = load_recipe(recipe, dict(settings or {}) | asked_preprocessing(options))
        plan = FoldPlan(folds, repeats, group, split, seed)
        folder = claim_folder(out, "train")
        run = SlideRun(inputs, folder, slide_options(options), record)
        patients = Patients.join(run.regions, clinical, options, record)
        labels, codings = labelled_patients(patients, several(target), several(use))
        # Faults of the table come back before the slow part starts.
        _clinical_inputs(patients, several(use), labels.index.tolist())
        audited_columns(patients, several(bias), labels.index.tolist())
        plan.assign(patients, labels)

    fitted = _fit(run, patients, labels, chosen, plan, several(use), fp32=False)
    if fp32_only := not fitted.agrees_with_fp32:
        fitted = _fit(run, patients, labels, chosen, plan, several(use), fp32=True)
    everyone, trainer, coding = fitted.everyone, fitted.trainer, fitted.coding
    run.account([tiles for bag in everyone for tiles in bag.regions])
    bags, names = trainer.bags, [bag.patient for bag in trainer.bags]
    with record.stage("cross-validate"):
        validation = CrossValidation.run(trainer, plan, patients, everyone, labels)
        evaluation = scoring.evaluate_scores(validation.runs, list(codings), patients) if plan.validates else None
    with record.stage("audit"):
        biases = audited_columns(patients, several(bias), names)
        used = coding.encode(patients.table, names).shown
        findings = audit_cohort(bags, labels.loc[names], biases, used, validation.scores(names), seed=seed)

    if chosen.views and not any(tiles.has_pixels for bag in bags for tiles in bag.usable):
        chosen = chosen.model_copy(update={"views": 0})
        if bags[0].usable[0].encoder:
            record.note(
                "Features can't be augmented. A model trained on the slides or tiles copes better with new stains."
            )
    learned_from = fitted.learned_from
    card = ModelCard(
        about=about,
        title=title or f"Model for {listing(codings, quote=False)}",
        recipe=chosen,
        encoder_identity=find_encoder(chosen.encoder).identity if bags[0].usable[0].encoder else None,
        clinical=coding,
        targets={
            name: _target_card(label_coding, labels.loc[names, name][learned_from], evaluation, name)
            for name, label_coding in codings.items()
        },
        fp32_only=fp32_only,
        tissue_filter=TissueHead.load().identity,
    )
    seen = [bag for bag, learned in zip(bags, learned_from, strict=True) if learned]
    supported = {name: validation.support(name, predictor) for name, predictor in fitted.predictors.items()}
    model = Model(card, supported, KnownPatients.of(seen), FamiliarTissue.of(seen))
    record.counts["patients"] = len(bags)
    record.write(folder)
    with record.stage("report"):
        model.save(folder / "model.safetensors")
        scoring.write_scores(validation.predictions, folder / "predictions.csv")
        scoring.write_scores(validation.regions, folder / "regions.csv")
        (folder / "repeats.csv").unlink(missing_ok=True)
        if validation.repeats is not None:
            scoring.write_scores(validation.repeats, folder / "repeats.csv")
        write_training_report(folder, model, plan.describe(), findings, evaluation, record.messages())
    record.write(folder)
    return Training(
        model, validation.predictions, validation.regions, evaluation, findings, folder / "report.html", record
    )


@dataclass(frozen=True)
class _Fitted:
    everyone: list[Bag]  # the trainer has only the usable ones
    trainer: Trainer
    coding: ClinicalCoding
    learned_from: np.ndarray
    predictors: dict[str, Predictor]
    agrees_with_fp32: bool


def _fit(
    run: SlideRun,
    patients: Patients,
    labels: pd.DataFrame,
    recipe: Recipe,
    plan: FoldPlan,
    use: list[str],
    *,
    fp32: bool,
) -> _Fitted:
    with run.record.stage("features"):
        everyone, agrees = training_bags(run, patients, labels.index, recipe, fp32=fp32)
    bags = [bag for bag in everyone if bag.usable]
    names = [bag.patient for bag in bags]
    coding, values = _clinical_inputs(patients, use, names)
    with run.record.stage("fit"), progress("Fitting", labels.shape[1]) as advance:
        groups = plan.groups(patients, labels.loc[names], shared_tiles(bags))
        trainer = Trainer.of(recipe, bags, values, groups, plan.seed)
        learned_from = plan.final_patients(patients, names, groups)
        predictors = {}
        for target, own in labels.loc[names].items():
            predictors[str(target)] = trainer.fit(str(target), own.to_numpy(), learned_from)
            advance(1)
        return _Fitted(everyone, trainer, coding, learned_from, predictors, agrees(list(predictors.values())))


def _clinical_inputs(patients: Patients, use: list[str], names: list[str]) -> tuple[ClinicalCoding, np.ndarray]:
    assert patients.table
    coding = ClinicalCoding.fit(patients.table, use, names)
    encoded = coding.encode(patients.table, names)
    patients.record.note(*encoded.notes)
    return coding, encoded.values


def _target_card(coding: LabelCoding, labels: pd.Series, evaluation: Evaluation | None, target: str) -> TargetCard:
    metrics = evaluation.metrics[target] if evaluation else {}
    found = {"auroc": metrics.get("auroc"), "image_auroc": metrics.get("auroc_image")}
    aurocs = {name: (e.value, e.low, e.high) for name, e in found.items() if e and np.isfinite(e.low)}
    return TargetCard(coding=coding, positives=(labels == 1).sum(), negatives=(labels == 0).sum(), **aurocs)
