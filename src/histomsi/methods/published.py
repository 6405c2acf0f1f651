"""A published tile classifier's score for a patient: the mean of its tiles' probabilities, as its makers take it."""

from typing import Self

import numpy as np
from scipy.special import expit, logit

from histomsi.methods.bag_size import variance_of_mean
from histomsi.methods.method import Evidence, Weights
from histomsi.methods.recipe import Recipe
from histomsi.methods.tile_features import TileFeatures

# That of probabilities spread evenly from 0 to 1. It matters only for a bag of a few tiles.
USUAL_TILE_VARIANCE = np.array(1 / 12)


class PublishedScorer:
    """A tile's features are the network's two logits."""

    def score_tiles(self, tiles: TileFeatures) -> np.ndarray:
        return np.diff(tiles.plain.astype(float), axis=1)

    def score_bag(self, tiles: TileFeatures | None, clinical: np.ndarray) -> Evidence:
        rows = np.zeros((len(clinical), 1))
        if tiles is None:
            return Evidence(rows, rows)
        probabilities = expit(self.score_tiles(tiles))
        mean = probabilities.mean().clip(1e-9, 1 - 1e-9)
        slope = 1 / max(mean * (1 - mean), 0.02)  # of the log odds
        return Evidence(rows + logit(mean), rows + slope**2 * variance_of_mean(probabilities, USUAL_TILE_VARIANCE))

    def arrays(self) -> Weights:
        return {"outputs": np.array(2)}

    @classmethod
    def from_arrays(cls, recipe: Recipe, arrays: Weights) -> Self:
        return cls()
