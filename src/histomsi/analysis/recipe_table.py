"""The figures of several recipes, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from histomsi.analysis.evaluation import Evaluation
from histomsi.analysis.findings import Finding
from histomsi.methods.model import ModelCard
from histomsi.stats.intervals import UNDEFINED, Estimate
from histomsi.stats.roc import compare_aurocs

METRICS = ("auroc", "sensitivity", "specificity", "ppv", "npv", "accuracy")


@dataclass(frozen=True)
class RecipeRow:
    name: str
    folder: str  # another recipe's, if the two came to the same model
    card: ModelCard
    evaluation: Evaluation
    findings: list[Finding]


def gain_over(row: RecipeRow, first: RecipeRow, target: str) -> Estimate:
    """The paired difference in AUROC, over the patients whom both scored."""
    if row.folder == first.folder:
        return UNDEFINED
    own, other = (each.evaluation.targets[target].patients for each in (row, first))
    both = own.join(other["score"].rename("other"), how="inner")
    return compare_aurocs(both["label"], both["score"], both["other"]).difference


def with_target(rows: Sequence[RecipeRow]) -> dict[str, list[RecipeRow]]:
    targets = dict.fromkeys(target for row in rows for target in row.evaluation.targets)
    return {target: [row for row in rows if target in row.evaluation.targets] for target in targets}


def recipe_table(rows: Sequence[RecipeRow]) -> pd.DataFrame:
    records = []
    for target, own_rows in with_target(rows).items():
        for row in own_rows:
            result = row.evaluation.targets[target]
            figures = {name: result.metrics[name] for name in METRICS} | {
                "auroc_minus_first": gain_over(row, own_rows[0], target)
            }
            record = {"recipe": row.name, "folder": row.folder, "target": target, "patients": len(result.patients)}
            for name, estimate in figures.items():
                record |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
            if spread := result.folds or result.runs:
                record |= {"mean_auroc": spread.mean.value, "sd_auroc": spread.sd}
            records.append(record)
    return pd.DataFrame(records)
