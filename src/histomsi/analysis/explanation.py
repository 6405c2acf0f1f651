"""Why a patient got their score: what each input added, and which parts of a tile."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from histomsi.methods.predictor import Panel
from histomsi.methods.tile_features import TileFeatures
from histomsi.stats.calibration import clipped_logit

MOST_EXACT_INPUTS = 6
SAMPLED_ORDERS = 12
GRID = 5


def contributions(
    panel: Panel, tiles: TileFeatures | None, clinical: np.ndarray, variable_of: Sequence[int]
) -> np.ndarray:
    """Targets × inputs: Shapley values in log odds, of the image and then of each variable. NaN for one not given.

    An input is left out by scoring the patient without it. The values lead from an average patient to the score.
    """
    columns = 1 + np.array(variable_of, int)
    given = np.zeros(1 + columns.max(initial=0), bool)
    given[0], given[columns] = tiles is not None, ~np.isnan(clinical)
    players = np.flatnonzero(given)
    orders = _orders(len(players))
    # Orders × steps × inputs: who has joined at each step.
    joined = np.zeros((len(orders), len(players) + 1, len(given)), bool)
    joined[..., players] = orders.argsort(axis=1)[:, None] < np.arange(len(players) + 1)[:, None]
    coalitions, place = np.unique(joined.reshape(-1, len(given)), axis=0, return_inverse=True)
    scores = np.empty((len(coalitions), len(panel.predictors)))
    for with_image in np.unique(coalitions[:, 0]):
        rows = coalitions[:, 0] == with_image
        own = np.where(coalitions[rows][:, columns], clinical, np.nan)
        scores[rows] = _scores(panel, tiles if with_image else None, own, has_variables=bool(given[1:].any()))
    gains = np.diff(clipped_logit(scores)[place.reshape(joined.shape[:2])], axis=1)
    values = np.full((len(panel.predictors), len(given)), np.nan)
    values[:, players] = np.take_along_axis(gains, orders.argsort(axis=1)[..., None], axis=1).mean(axis=0).T
    return values


def occlusion_map(tile: np.ndarray, evidence: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """How far a tile's evidence falls when each square of a grid is painted over with the tile's mean colour.

    Any painted square moves it somewhat, wherever it lies, so the median square counts as none.
    """
    edges = np.linspace(0, len(tile), GRID + 1).round().astype(int)
    copies = np.repeat(tile[None], GRID**2, axis=0)
    for copy, (rows, columns) in zip(copies, itertools.product(itertools.pairwise(edges), repeat=2), strict=True):
        copy[slice(*rows), slice(*columns)] = tile.mean(axis=(0, 1))
    values = evidence(copies)
    return (np.median(values) - values).reshape(GRID, GRID)


def _scores(panel: Panel, tiles: TileFeatures | None, clinical: np.ndarray, *, has_variables: bool) -> np.ndarray:
    """With all variables left out the calibration stays theirs, or its offset would pass for their effect."""
    evidence, columns = panel.evidence(tiles, clinical), []
    for task, predictor in enumerate(panel.predictors.values()):
        alone = predictor.calibrations[0]
        if has_variables:
            calibration = (predictor.clinical if tiles is None else None) or predictor.combined or alone
            columns.append(calibration.probabilities(evidence[:, task], clinical).score)
        else:
            columns.append(alone.probabilities(evidence[:, task]).score if tiles else np.array([alone.prevalence]))
    return np.column_stack(columns)


def _orders(players: int) -> np.ndarray:
    if players <= MOST_EXACT_INPUTS:
        return np.array(list(itertools.permutations(range(players))), int)
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(players), (SAMPLED_ORDERS, 1)), axis=1)
    return np.vstack([orders, orders[:, ::-1]])
