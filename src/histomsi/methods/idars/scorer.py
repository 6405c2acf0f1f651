"""A patient's evidence under IDaRS: the tiles' probabilities, aggregated."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from histomsi.methods.aggregation import RULES
from histomsi.methods.bag_size import SizeEffect, variance_of_mean
from histomsi.methods.method import Evidence, Weights
from histomsi.methods.recipe import Recipe
from histomsi.methods.tile_features import TileFeatures


@dataclass(frozen=True)
class IdarsScorer:
    weights: np.ndarray  # features × members
    offsets: np.ndarray
    rule: np.ndarray  # its place in RULES
    drift: np.ndarray
    variance: np.ndarray
    jackknife: np.ndarray
    model_variance: np.ndarray  # stands in for the jackknife when there is one member

    def score_tiles(self, tiles: TileFeatures) -> np.ndarray:
        return self._probabilities(tiles).mean(axis=1, keepdims=True)

    def score_bag(self, tiles: TileFeatures | None, clinical: np.ndarray) -> Evidence:
        rows = np.zeros((len(clinical), 1))
        if tiles is None:
            return Evidence(rows, rows)
        probabilities, size_effect = self._probabilities(tiles), SizeEffect(self.drift, self.variance)
        name, aggregate = list(RULES.items())[int(self.rule)]
        members = aggregate(probabilities) - size_effect.drift_at(len(tiles))
        sampling = size_effect.variance_at(len(tiles))
        if name == "mean":
            sampling = variance_of_mean(probabilities.mean(axis=1), size_effect.variance_at(1))
        return Evidence(rows + members.mean(), rows + self.jackknife * members.var() + self.model_variance + sampling)

    def arrays(self) -> Weights:
        return vars(self)

    @classmethod
    def from_arrays(cls, recipe: Recipe, arrays: Weights) -> Self:
        return cls(**arrays)

    def _probabilities(self, tiles: TileFeatures) -> np.ndarray:
        """Tiles × members, each the mean over the tile's views."""
        return expit(tiles.rows @ self.weights + self.offsets)[tiles.index.variants].mean(axis=1)
