"""The cells of a tile, a patient and a cohort, as in IDaRS's Figs. S6 and S8 (Bilal et al. 2021)."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from histomsi.networks.nucleus_models import EPITHELIAL, INFLAMMATORY, NUCLEUS_TYPES
from histomsi.stats.intervals import TAIL, Estimate
from histomsi.stats.two_groups import Contrast, holm, welch

TYPES = list(NUCLEUS_TYPES)
TIL = "til_abundance"
TIL_WINDOW_UM = 64
MIN_TUMOUR_NUCLEI = 10  # fewer may all be mistyped, and one such among lymphocytes would give the highest score
BOOTSTRAPS = 100
MIN_PATIENTS = 5  # of each class
ALPHA = 0.05


class Tally:
    """Counts of an area's nuclei. They are kept by half windows, so no nucleus has to be."""

    def __init__(self, size_um: np.ndarray) -> None:
        self._size_um = size_um
        columns, rows = np.maximum(np.rint(2 * size_um / TIL_WINDOW_UM), 2).astype(int)
        self._grid = np.zeros((rows, columns, len(TYPES)), np.int32)
        self.mm2 = 0.0

    def add(self, centres_um: np.ndarray, types: np.ndarray) -> None:
        columns, rows = (centres_um / self._size_um * self._grid.shape[1::-1]).astype(int).T
        np.add.at(self._grid, (rows, columns, types), 1)

    def row(self) -> dict[str, float]:
        counts = self._grid.sum(axis=(0, 1)).tolist()
        windows = self._grid[1:, 1:] + self._grid[1:, :-1] + self._grid[:-1, 1:] + self._grid[:-1, :-1]
        has_tumour = sum(counts[kind] for kind in EPITHELIAL) >= MIN_TUMOUR_NUCLEI
        til = til_abundance(windows[..., EPITHELIAL].sum(-1), windows[..., INFLAMMATORY]) if has_tumour else math.nan
        return {"area_mm2": self.mm2, "n_nuclei": sum(counts), **dict(zip(TYPES, counts, strict=True)), TIL: til}


def til_abundance(tumour: np.ndarray, lymphocytes: np.ndarray) -> float:
    """Shaban et al.'s score (2019), from the counts in each window, of which some must hold tumour."""
    both = tumour + lymphocytes
    tumour, lymphocytes = (counts[both > 0] / both[both > 0] for counts in (tumour, lymphocytes))
    colocalisation = 2 * (tumour @ lymphocytes) / (tumour @ tumour + lymphocytes @ lymphocytes)
    return float(colocalisation / 2 * lymphocytes.sum() / tumour.sum())


def patient_composition(tiles: pd.DataFrame) -> pd.DataFrame:
    """By patient: counts, each type's share, and the mean TIL abundance of the tiles that have one."""
    by_patient = tiles.groupby("patient")
    totals = by_patient[["area_mm2", "n_nuclei", *TYPES]].sum(min_count=1)
    shares = totals[TYPES].div(totals["n_nuclei"].where(totals["n_nuclei"] > 0), axis=0).add_suffix("_share")
    return pd.concat([by_patient["n_nuclei"].count().rename("n_tiles"), totals, shares, by_patient[TIL].mean()], axis=1)


@dataclass(frozen=True)
class CohortCells:
    positives: int
    negatives: int
    weights: pd.DataFrame  # a row for each bootstrap, and a column for each type
    densities: dict[str, Contrast]  # nuclei per mm², with p allowing for the number of types
    til: Contrast
    til_values: tuple[np.ndarray, np.ndarray]  # of the positive and of the negative patients

    def weight(self, kind: str) -> Estimate:
        return Estimate(float(self.weights[kind].mean()), *self.weights[kind].quantile([TAIL, 1 - TAIL]))

    @property
    def differing(self) -> dict[str, bool]:
        """The types whose density differs between the classes, and whether the positives have more."""
        return {kind: found.difference.value > 0 for kind, found in self.densities.items() if found.p < ALPHA}


def compare_classes(tiles: pd.DataFrame, labels: pd.Series, seed: int = 0) -> CohortCells | None:
    """`labels` has 1, 0 or NaN by patient. None if a class has too few patients."""
    tiles = tiles[(tiles["area_mm2"] > 0) & tiles["patient"].map(labels).notna()]
    patients = patient_composition(tiles)
    positive = (labels[patients.index] == 1).to_numpy()
    if min(positive.sum(), (~positive).sum()) < MIN_PATIENTS:
        return None
    per_mm2 = patients[TYPES].div(patients["area_mm2"], axis=0).to_numpy(float)
    contrasts = [welch(values[positive], values[~positive]) for values in per_mm2.T]
    adjusted = holm([contrast.p for contrast in contrasts]).tolist()
    densities = {kind: replace(found, p=p) for kind, found, p in zip(TYPES, contrasts, adjusted, strict=True)}
    til = patients[TIL][positive].dropna().to_numpy(float), patients[TIL][~positive].dropna().to_numpy(float)
    weights = _svm_weights(tiles, patients.index.get_indexer(tiles["patient"]), positive, seed)
    til_contrast = welch(*til) if min(map(len, til)) >= MIN_PATIENTS else Contrast()
    return CohortCells(int(positive.sum()), int((~positive).sum()), weights, densities, til_contrast, til)


def _svm_weights(tiles: pd.DataFrame, owners: np.ndarray, positive: np.ndarray, seed: int) -> pd.DataFrame:
    """Patients are drawn within their class. Both classes weigh the same, and so do patients with few or many tiles."""
    from sklearn.svm import LinearSVC  # slow to import

    profiles = tiles[TYPES].div(tiles["area_mm2"], axis=0).to_numpy(float)
    shares = 1 / np.bincount(owners)[owners]
    profiles = profiles - np.average(profiles, axis=0, weights=shares)
    profiles /= np.maximum(np.sqrt(np.average(profiles**2, axis=0, weights=shares)), 1e-6)
    rng, weights = np.random.default_rng(seed), []
    for _ in range(BOOTSTRAPS):
        drawn = np.zeros(len(positive))
        for members in (np.flatnonzero(positive), np.flatnonzero(~positive)):
            np.add.at(drawn, rng.choice(members, len(members)), len(positive) / 2 / len(members))
        weights.append(LinearSVC(dual=False).fit(profiles, positive[owners], drawn[owners] * shares).coef_[0])
    return pd.DataFrame(weights, columns=TYPES)
