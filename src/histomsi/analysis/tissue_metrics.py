"""How well a tissue classifier tells each class from the rest."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from histomsi.stats.intervals import Estimate, clopper_pearson
from histomsi.stats.roc import auroc_interval


def tissue_metrics(
    classes: Sequence[str], truth: np.ndarray, probabilities: np.ndarray
) -> dict[str, dict[str, Estimate]]:
    """`truth` has each tile's place among the classes."""
    called = probabilities.argmax(axis=1)
    metrics = {"all": {"accuracy": clopper_pearson(int(np.sum(called == truth)), len(truth))}}
    for number, name in enumerate(classes):
        is_it, is_called = truth == number, called == number
        shares = {"sensitivity": is_called[is_it], "specificity": ~is_called[~is_it], "ppv": is_it[is_called]}
        metrics[name] = {metric: clopper_pearson(int(hits.sum()), len(hits)) for metric, hits in shares.items()}
        metrics[name]["auroc"] = auroc_interval(is_it, probabilities[:, number])
    return metrics


def confusion_table(classes: Sequence[str], truth: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """A row for each true class, and a column for each call."""
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth, probabilities.argmax(axis=1)), 1)
    return pd.DataFrame(counts, index=list(classes), columns=list(classes))
