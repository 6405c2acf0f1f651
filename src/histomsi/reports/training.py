"""The reports of `train` and `calibrate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from histomsi.analysis.evaluation import Evaluation
from histomsi.analysis.findings import Finding
from histomsi.analysis.input_subsets import WithLess
from histomsi.analysis.recipe_table import RecipeRow, gain_over, with_target
from histomsi.analysis.tile_scores import TileScores
from histomsi.cohort.variables import Encoded
from histomsi.methods.model import Model
from histomsi.methods.recipe import Recipe
from histomsi.progress import progress
from histomsi.reports.page import evaluation_context, write_page
from histomsi.reports.regions import LEGENDS, ShownRegion, ShownTile, draw_region, draw_tiles
from histomsi.stats.intervals import Estimate
from histomsi.stats.thresholds import positives_needed

GALLERY_TILES, GALLERY_PX = 8, 160
MAPS_PER_CLASS = 2


@dataclass(frozen=True)
class TrainingAccount:
    plan: str
    # These have a row for each patient of the cohort.
    labels: pd.DataFrame
    biases: pd.DataFrame  # those that were ablated
    clinical: Encoded
    details: Mapping[str, Any]
    with_less: Mapping[str, WithLess]
    tile_scores: Sequence[TileScores]  # out of fold


def write_training_report(
    out: Path,
    model: Model,
    account: TrainingAccount,
    findings: Sequence[Finding],
    evaluation: Evaluation | None,
    messages: Mapping[str, Any],
) -> None:
    # Plotting is slow to import.
    from histomsi.reports.audit import write_findings
    from histomsi.reports.method_sections import write_method_sections

    sections = {
        "checks": write_findings(findings, out),
        "section": evaluation_context(evaluation, out),
        "methods": write_method_sections(out, model, account),
        "galleries": {target: _class_galleries(account, str(target)) for target in account.labels},
        "maps": _maps(out, account),
    }
    write_page(out / "report.html", "train.html", model=model, account=account, **sections, **LEGENDS, **messages)


def write_comparison_report(
    out: Path, rows: Sequence[RecipeRow], plan: str, biases: Sequence[str], messages: Mapping[str, Any]
) -> None:
    from histomsi.reports.method_plots import recipes_plot

    by_target = with_target(rows)
    plots = {
        target: recipes_plot({row.name: row.evaluation.metrics[target]["auroc"] for row in own})
        for target, own in by_target.items()
    }
    alarms = dict.fromkeys((f.severity, f.message) for row in rows for f in row.findings if f.severity == "danger")
    context = {"by_target": by_target, "plots": plots, "gain_over": gain_over, "alarms": alarms, "biases": biases}
    write_page(out / "report.html", "compare.html", rows=rows, plan=plan, **context, **messages)


def write_calibration_report(
    out: Path, original: Model, model: Model, evaluation: Evaluation, messages: Mapping[str, Any]
) -> None:
    context = {
        "section": evaluation_context(evaluation, out),
        "needed": positives_needed(model.card.recipe.sensitivity),
    }
    write_page(out / "report.html", "calibrate.html", original=original, model=model, **context, **messages)


def write_tissue_report(
    out: Path,
    recipe: Recipe,
    learned: Mapping[str, int],
    metrics: Mapping[str, Mapping[str, Estimate]],
    confusion: pd.DataFrame,
    messages: Mapping[str, Any],
) -> None:
    from histomsi.reports.evaluation import write_metrics  # plotting is slow to import

    write_metrics(metrics, out)
    context = {"recipe": recipe, "learned": learned, "metrics": metrics, "confusion": confusion}
    write_page(out / "report.html", "train_filter.html", **context, **LEGENDS, **messages)


def _class_galleries(account: TrainingAccount, target: str) -> dict[str, list[ShownTile]]:
    """For each class, the tiles of its patients that look most like it: one from each patient."""
    galleries, labels = {}, account.labels[target].to_dict()
    for name, label, end in (("positive", 1, TileScores.highest), ("negative", 0, TileScores.lowest)):
        own = [(end(s, target, 1)[0], s.patient) for s in account.tile_scores if labels[s.patient] == label]
        best = {patient: tile for tile, patient in sorted(own, key=lambda pair: pair[0].score, reverse=not label)}
        chosen = sorted(best.values(), key=lambda tile: tile.score, reverse=bool(label))[:GALLERY_TILES]
        galleries[name] = draw_tiles(chosen, GALLERY_PX)
        for tile in chosen:
            tile.part.close()
    return galleries


def _maps(out: Path, account: TrainingAccount) -> list[tuple[str, ShownRegion]]:
    """Every slide's go to the previews folder, and the first few of each class into the report."""
    shown: dict[float, list[tuple[str, ShownRegion]]] = {1: [], 0: []}
    slides, primary = [own for own in account.tile_scores if own.tiles.layout.geometry], account.labels.iloc[:, 0]
    with progress("Drawing heatmaps", len(slides)) as advance:
        for own in slides:
            region = draw_region(out, list(account.labels), own.tiles, own)
            if len(chosen := shown.get(primary[own.patient], [])) < MAPS_PER_CLASS:
                chosen.append((own.patient, region))
            advance(1)
    return [*shown[1], *shown[0]]
