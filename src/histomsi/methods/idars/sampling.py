"""Draw and rank: which tiles each iteration trains on."""

import numpy as np


def draw(size: int, top: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A patient's top tiles, then random ones up to `count`.

    A small bag repeats its tiles, evenly, so that every patient weighs the same whatever their number.
    """
    others = rng.permutation(size)
    if size >= count:
        others = others[~np.isin(others, top)]
    return np.concatenate([top, np.resize(others, count - len(top))])


def rank(tiles: np.ndarray, confidence: np.ndarray, count: int) -> np.ndarray:
    """The `count` distinct tiles of which the network was surest, repeated if there are fewer."""
    distinct, place = np.unique(tiles, return_inverse=True)
    means = np.bincount(place, confidence) / np.bincount(place)
    return np.resize(distinct[np.argsort(-means, kind="stable")[:count]], count)


def undersample(sizes: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Each patient's tiles for plain tile classification: all of the class with fewer, and as many of the other."""
    classes = np.repeat(labels, sizes)
    count = min(np.sum(classes == 0), np.sum(classes == 1))
    chosen = np.zeros(len(classes), bool)
    for label in (0, 1):
        chosen[rng.choice(np.flatnonzero(classes == label), count, replace=False)] = True
    return [np.flatnonzero(own) for own in np.split(chosen, np.cumsum(sizes)[:-1])]
