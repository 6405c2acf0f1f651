"""How well found nuclei agree with annotated ones, as HoVer-Net's makers measure it (Graham et al. 2019)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from histomsi.stats.intervals import TAIL, UNDEFINED, Estimate

PAIRING_PX = 12  # at 0.25 µm/px
BOOTSTRAPS = 1000
NONE = -1  # the type of the missing partner of an unpaired nucleus


@dataclass(frozen=True)
class Instances:
    labels: np.ndarray  # 0 outside nuclei, and 1 to n, with none left out, within them
    types: np.ndarray  # of nuclei 1 to n

    @property
    def areas(self) -> np.ndarray:
        return np.bincount(self.labels.ravel(), minlength=len(self.types) + 1)[1:]

    @property
    def centres(self) -> np.ndarray:
        """x and y."""
        rows, columns = np.nonzero(self.labels)
        owners = self.labels[rows, columns] - 1
        sums = [np.bincount(owners, position, len(self.types)) for position in (columns, rows)]
        return np.column_stack(sums) / self.areas[:, None]


@dataclass(frozen=True)
class Agreement:
    """In one field."""

    scores: dict[str, float]  # dice, aji, dq, sq and pq; NaN where there is nothing to score
    pairs: np.ndarray  # (n, 2): the annotated and the found type of nuclei that were paired by their centres


def compare(truth: Instances, found: Instances, pairing_px: float = PAIRING_PX) -> Agreement:
    true_areas, found_areas = truth.areas, found.areas
    both = (truth.labels > 0) & (found.labels > 0)
    shape = len(truth.types), len(found.types)
    shared = np.zeros(shape)
    np.add.at(shared, (truth.labels[both] - 1, found.labels[both] - 1), 1)
    unions = true_areas[:, None] + found_areas - shared
    iou = shared / unions
    matched = iou[iou > 0.5]

    touched = np.flatnonzero(shared.any(axis=1))
    best = iou[touched].argmax(axis=1) if len(touched) else touched
    missed = np.delete(true_areas, touched).sum() + np.delete(found_areas, best).sum()
    scores = {
        "dice": _ratio(2 * both.sum(), true_areas.sum() + found_areas.sum()),
        "aji": _ratio(shared[touched, best].sum(), unions[touched, best].sum() + missed),
        "dq": _ratio(2 * len(matched), sum(shape)),
        "sq": _ratio(matched.sum(), len(matched)),
        "pq": _ratio(2 * matched.sum(), sum(shape)),
    }
    return Agreement(scores, _paired_types(truth, found, pairing_px))


def summarise(fields: Sequence[Agreement], groups: Mapping[str, Sequence[int]], seed: int = 0) -> dict[str, Estimate]:
    """Mean scores, and F pooled over the fields for detection and each group of types. Intervals resample fields."""
    draws = np.random.default_rng(seed).multinomial(len(fields), np.full(len(fields), 1 / len(fields)), BOOTSTRAPS)

    def estimate(parts: Callable[[Agreement], tuple[float, float]]) -> Estimate:
        counts = np.array([parts(field) for field in fields], float)
        if np.isnan(value := _ratio(*counts.sum(axis=0))):
            return UNDEFINED
        tops, bottoms = (draws @ counts).T
        if np.count_nonzero(counts[:, 1]) < 2:
            return Estimate(value)
        return Estimate(value, *np.quantile(tops[bottoms > 0] / bottoms[bottoms > 0], [TAIL, 1 - TAIL]).tolist())

    def mean(name: str) -> Estimate:
        return estimate(lambda field: (0, 0) if np.isnan(field.scores[name]) else (field.scores[name], 1))

    def f_score(types: Sequence[int] | None) -> Estimate:
        return estimate(lambda field: _f_parts(field.pairs, types))

    means = {name: mean(name) for name in fields[0].scores}
    return means | {"f_detection": f_score(None)} | {f"f_{name}": f_score(types) for name, types in groups.items()}


def _f_parts(pairs: np.ndarray, types: Sequence[int] | None) -> tuple[float, float]:
    """A pair with the wrong type counts twice as much as a nucleus that is missed or made up."""
    members = pairs != NONE if types is None else np.isin(pairs, types)
    right = 2 * members.all(axis=1).sum()
    wrong = members.sum(axis=1) == 1
    return right, right + wrong.sum() + (wrong & (pairs != NONE).all(axis=1)).sum()


def _paired_types(truth: Instances, found: Instances, pairing_px: float) -> np.ndarray:
    distances = cdist(truth.centres, found.centres)
    rows, columns = linear_sum_assignment(distances)
    near = distances[rows, columns] <= pairing_px
    rows, columns = rows[near], columns[near]
    pairs = [
        *zip(truth.types[rows], found.types[columns], strict=True),
        *((kind, NONE) for kind in np.delete(truth.types, rows)),
        *((NONE, kind) for kind in np.delete(found.types, columns)),
    ]
    return np.array(pairs, int).reshape(-1, 2)


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else np.nan
