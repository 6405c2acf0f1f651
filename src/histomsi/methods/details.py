"""What a method can tell of its final fit, for the training report."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from histomsi.stats.intervals import Estimate


@dataclass(frozen=True)
class Embedding:
    """Patient features under one network."""

    points: np.ndarray  # their first two principal components
    # Squared distance correlation with each bias, among negatives: those it learned from, and those it didn't.
    dependence: dict[str, tuple[float, float]]
    log: pd.DataFrame


@dataclass(frozen=True)
class XDeepDetails:
    log: pd.DataFrame  # a row for each batch: the loss, and the dependence on the label and on each bias
    network_share: dict[str, float]  # of each target's evidence; the rest is the linear head's
    patients: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # those in the embeddings
    before: Embedding | None = None  # a twin, trained without ablation
    after: Embedding | None = None


@dataclass(frozen=True)
class IdarsDetails:
    log: pd.DataFrame  # a row for each member and iteration: the loss, the validation AUROC and the top tiles carried
    kept: list[int]  # each member's iteration
    rules: dict[str, tuple[Estimate, Estimate]]  # AUROC on the validation patients: as is, and with no size effect
    rule: str
    top_tiles: dict[int, np.ndarray]  # the first member's, by patient


@dataclass(frozen=True)
class TreeDetails:
    trees: int
    patients: np.ndarray
    shap: np.ndarray  # patients × variables in log odds, from the member that didn't see each
    base: np.ndarray  # each patient's log odds before any variable
    redundancy: np.ndarray  # a linkage matrix of the variables
