"""A patient's evidence under IDaRS: the tiles' probabilities, aggregated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from histomsi.methods.aggregation import RULES, Rule
from histomsi.methods.bag_size import SizeEffect, variance_of_mean
from histomsi.methods.method import Evidence, Weights
from histomsi.methods.recipe import Recipe
from histomsi.methods.tile_features import TileFeatures


@dataclass(frozen=True)
class IdarsScorer:
    weights: np.ndarray  # features × members
    offsets: np.ndarray
    rule: np.ndarray  # its place in RULES
    centres: np.ndarray  # of each member's scores
    spreads: np.ndarray
    drift: np.ndarray
    variance: np.ndarray
    jackknife: np.ndarray
    model_variance: np.ndarray  # stands in for the jackknife when there is one member

    def score_tiles(self, tiles: TileFeatures) -> np.ndarray:
        probabilities = tile_probabilities(tiles, self.weights, self.offsets)
        return ((probabilities - self.centres) / self.spreads).mean(axis=1, keepdims=True)

    def score_bag(self, tiles: TileFeatures | None, clinical: np.ndarray) -> Evidence:
        rows = np.zeros((len(clinical), 1))
        if tiles is None:
            return Evidence(rows, rows)
        size_effect = SizeEffect(self.drift, self.variance)
        name, aggregate = list(RULES.items())[int(self.rule)]
        scores = aggregate(tile_probabilities(tiles, self.weights, self.offsets))
        members = (scores - self.centres) / self.spreads - size_effect.drift_at(len(tiles))
        sampling = size_effect.variance_at(len(tiles))
        if name == "mean":
            sampling = variance_of_mean(self.score_tiles(tiles), size_effect.variance_at(1))
        return Evidence(rows + members.mean(), rows + self.jackknife * members.var() + self.model_variance + sampling)

    def arrays(self) -> Weights:
        return vars(self)

    @classmethod
    def from_arrays(cls, recipe: Recipe, arrays: Weights) -> Self:
        return cls(**arrays)


@dataclass(frozen=True)
class Aggregated:
    """The validation patients' scores under one rule.

    Members stop at different iterations, and the longest trained is the surest. So each one's scores are standardised.
    """

    centres: np.ndarray
    spreads: np.ndarray
    size_effect: SizeEffect
    plain: np.ndarray
    fair: np.ndarray  # less what the number of tiles adds

    @classmethod
    def of(cls, rule: Rule, probabilities: Sequence[Sequence[np.ndarray]], labels: np.ndarray) -> Self:
        """From those of each tile, by member and patient."""
        scores = [np.array([RULES[rule](bag) for bag in own]) for own in probabilities]
        centres, spreads = np.array([(own.mean(), own.std()) for own in scores]).T
        spreads = np.where(spreads > 1e-6, spreads, 1)
        bags, member = (
            [np.random.default_rng(0).permutation(bag) for own in probabilities for bag in own],
            np.repeat(range(len(scores)), list(map(len, scores))),
        )

        def score(drawn: list[tuple[int, np.ndarray]]) -> np.ndarray:
            tiles = np.column_stack([bags[patient][rows] for patient, rows in drawn])
            return (RULES[rule](tiles) / spreads[member[[patient for patient, _ in drawn]]])[:, None]

        size_effect = SizeEffect.measure(score, [len(bag) for bag in bags], labels, targets=1)
        plain = (np.concatenate(scores) - centres[member]) / spreads[member]
        return cls(centres, spreads, size_effect, plain, plain - [size_effect.drift_at(len(bag))[0] for bag in bags])


def tile_probabilities(tiles: TileFeatures, weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each is the mean over the tile's views."""
    return expit(tiles.rows @ weights + offsets)[tiles.index.variants].mean(axis=1)
