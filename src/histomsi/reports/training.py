"""The reports of `train` and `calibrate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from histomsi.analysis.evaluation import Evaluation
from histomsi.analysis.findings import Finding
from histomsi.methods.model import Model
from histomsi.reports.page import evaluation_context, write_page
from histomsi.stats.thresholds import positives_needed


def write_training_report(
    out: Path,
    model: Model,
    plan: str,
    findings: Sequence[Finding],
    evaluation: Evaluation | None,
    messages: Mapping[str, Any],
) -> None:
    from histomsi.reports.audit import write_findings  # plotting is slow to import

    sections = {"checks": write_findings(findings, out), "section": evaluation_context(evaluation, out)}
    write_page(out / "report.html", "train.html", model=model, plan=plan, **sections, **messages)


def write_calibration_report(
    out: Path, original: Model, model: Model, evaluation: Evaluation, messages: Mapping[str, Any]
) -> None:
    context = {
        "section": evaluation_context(evaluation, out),
        "needed": positives_needed(model.card.recipe.sensitivity),
    }
    write_page(out / "report.html", "calibrate.html", original=original, model=model, **context, **messages)
