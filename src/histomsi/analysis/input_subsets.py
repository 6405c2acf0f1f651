"""How a model does with fewer inputs: without the image or the variables, and with only a few tiles."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from histomsi.cohort.known import KNOWN
from histomsi.cohort.variables import ClinicalCoding
from histomsi.methods.predictor import Panel
from histomsi.methods.tile_features import TileFeatures
from histomsi.stats.intervals import Estimate
from histomsi.stats.roc import auroc_interval

TILE_COUNTS = (1, 2, 4, 8, 16, 32, 40)


@dataclass(frozen=True)
class Subset:
    name: str
    image: bool
    features: np.ndarray  # which clinical ones are given


def subsets_of(coding: ClinicalCoding, reads_images: bool) -> list[Subset]:
    general = [name for name in coding.names if name in KNOWN]
    everything = ", ".join(coding.names) if general == coding.names else "all variables"
    variables = {everything: coding.names, ", ".join(general): general, "": []}
    return [
        Subset(
            ", ".join(filter(None, ["image" * image, name])),
            image,
            np.isin(np.array(coding.names)[coding.feature_variables], names),
        )
        for image in ([True, False] if reads_images else [False])
        for name, names in variables.items()
        if image or names
    ]


def scores_with_less(
    panel: Panel, tiles: TileFeatures | None, clinical: np.ndarray, subsets: Sequence[Subset]
) -> Iterator[tuple[tuple[str, str | int], float]]:
    """One patient's scores, by target and by the subset's name or the number of tiles."""
    for with_image in [True, False][tiles is None :]:
        if not (chosen := [subset for subset in subsets if subset.image == with_image]):
            continue
        rows = np.where([subset.features for subset in chosen], clinical, np.nan)
        scored = panel.score(tiles if with_image else None, rows)
        for target, columns in scored.items():
            yield from (((target, subset.name), score) for subset, score in zip(chosen, columns["score"], strict=True))
        for count in TILE_COUNTS if with_image and tiles else ():
            assert tiles
            fewer = panel.score(tiles.sample(count), rows[-1:]) if count < len(tiles) else scored
            yield from (((target, count), columns["score"][-1]) for target, columns in fewer.items())


@dataclass(frozen=True)
class WithLess:
    """One target's out-of-fold AUROCs."""

    inputs: dict[str, Estimate]
    tiles: dict[int, Estimate]  # from the image alone, with at most so many
    clinical: Estimate | None  # from all the variables and no image

    @classmethod
    def of(
        cls, scores: Mapping[str, Mapping[tuple[str, str | int], float]], labels: pd.Series, subsets: Sequence[Subset]
    ) -> Self:
        """Every row rests on the same patients: those who have all the scores."""
        own = {
            patient: {key: score for (target, key), score in row.items() if target == labels.name}
            for patient, row in scores.items()
        }
        table = pd.DataFrame.from_dict(dict(sorted(own.items(), key=lambda item: -len(item[1]))), "index").dropna()
        table = table[labels.reindex(table.index).notna()]
        aurocs = {key: auroc_interval(labels[table.index], column) for key, column in table.items()}
        return cls(
            {key: auroc for key, auroc in aurocs.items() if isinstance(key, str)},
            {key: auroc for key, auroc in aurocs.items() if isinstance(key, int)},
            next((aurocs.get(subset.name) for subset in subsets if not subset.image), None),
        )
