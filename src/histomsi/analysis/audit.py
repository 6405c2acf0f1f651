"""Running every check on a cohort, with the chance of any false alarm held down."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from histomsi.analysis.bias_checks import as_groups, features_finding, held_out_finding, within_finding
from histomsi.analysis.duplicates import duplicate_finding, shared_tiles
from histomsi.analysis.findings import SEVERITIES, Finding
from histomsi.analysis.label_checks import as_variable, check_suspect, suspects
from histomsi.slides.bags import Bag

# Each is shared among its family's tests, so a clean cohort raises an alarm in about 5% of audits at most.
LABEL_ALPHA = 0.035
FEATURE_ALPHA = 0.015

# Out-of-fold scores for a target, with each of these groups held out whole. None if no such folds exist.
HeldOutScores = Callable[[str, pd.Series], pd.Series | None]


def audit_cohort(
    bags: Sequence[Bag],
    labels: pd.DataFrame,
    biases: pd.DataFrame,
    clinical: pd.DataFrame,
    scores: pd.DataFrame,
    *,
    held_out_scores: HeldOutScores | None = None,
    seed: int = 0,
) -> list[Finding]:
    """The findings, worst first. Every table has a row for each bag, indexed by patient.

    `scores` has a column for each target that has scores from a model which didn't see the patient.
    """
    tile_counts = pd.Series([bag.n_tiles for bag in bags], index=labels.index)
    has_images = tile_counts.any()
    suspected = [own for own in suspects(tile_counts, biases, clinical) if has_images or own.kind != "tile_count"]
    alpha = LABEL_ALPHA / max(len(suspected), 1) / labels.shape[1]
    findings = [check_suspect(suspect, labels[target], alpha, seed) for target in labels for suspect in suspected]
    if has_images:
        findings.append(duplicate_finding(bags, shared_tiles(bags)))
        means = pd.DataFrame(np.stack([bag.features().mean(axis=0) for bag in bags]), index=labels.index)
    for name, column in biases.items() if has_images else ():
        groups = as_groups(as_variable(column))
        linked = {target for target in labels if name in linked_biases(findings, str(target))}
        shown = features_finding(means, groups, labels.iloc[:, 0], FEATURE_ALPHA / biases.shape[1], seed)
        is_shown = shown.severity != "ok"
        findings.append(replace(shown, severity="danger") if is_shown and linked else shown)
        for target, own in scores.items() if groups.nunique() > 1 else ():
            findings.append(within_finding(own, labels[target], groups, target in linked, seed))
            if held_out_scores and (held_out := held_out_scores(str(target), groups)) is not None:
                findings.append(
                    held_out_finding(own, held_out, labels[target], str(name), is_shown or target in linked)
                )
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def linked_biases(findings: Sequence[Finding], target: str) -> set[str | None]:
    """The biases that were found to predict this target."""
    return {f.column for f in findings if (f.kind, f.target) == ("bias_predicts_label", target) and f.severity != "ok"}
