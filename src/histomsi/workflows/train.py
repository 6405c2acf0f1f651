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
from histomsi.methods.recipe import load_recipe
from histomsi.methods.recognition import FamiliarTissue, KnownPatients
from histomsi.methods.validation import Trainer
from histomsi.networks.encoders import find_encoder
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

    def fit(fp32: bool) -> tuple[list[Bag], list[Bag], Trainer, ClinicalCoding, dict[str, Predictor], bool]:
        with record.stage("features"):
            everyone, agrees = training_bags(run, patients, labels.index, chosen, fp32=fp32)
        bags = [bag for bag in everyone if bag.usable]
        names = [bag.patient for bag in bags]
        coding, values = _clinical_inputs(patients, several(use), names)
        with record.stage("fit"), progress("Fitting", len(codings)) as advance:
            groups = plan.groups(patients, labels.loc[names], shared_tiles(bags))
            trainer = Trainer.of(chosen, bags, values, groups, seed)
            predictors = {}
            for name in codings:
                predictors[name] = trainer.fit(
                    name, labels.loc[names, name].to_numpy(), plan.final_patients(patients, names)
                )
                advance(1)
            return everyone, bags, trainer, coding, predictors, agrees(list(predictors.values()))

    everyone, bags, trainer, coding, predictors, agreed = fit(fp32=False)
    if not agreed:
        everyone, bags, trainer, coding, predictors, _ = fit(fp32=True)
    run.account([tiles for bag in everyone for tiles in bag.regions])
    names = [bag.patient for bag in bags]
    with record.stage("cross-validate"):
        validation = CrossValidation.run(trainer, plan, patients, everyone, labels)
        evaluation = scoring.evaluate_scores(validation.runs, list(codings), patients) if plan.validates else None
    with record.stage("audit"):
        biases = audited_columns(patients, several(bias), names)
        used = coding.encode(patients.table, names).shown
        findings = audit_cohort(bags, labels.loc[names], biases, used, validation.scores(names), seed=seed)

    learned_from = plan.final_patients(patients, names)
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
        fp32_only=not agreed,
    )
    seen = [bag for bag, learned in zip(bags, learned_from, strict=True) if learned]
    supported = {name: validation.support(name, predictor) for name, predictor in predictors.items()}
    model = Model(card, supported, KnownPatients.of(seen), FamiliarTissue.of(seen))
    record.counts["patients"] = len(bags)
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
