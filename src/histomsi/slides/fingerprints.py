"""Fingerprints that recognise a tile after it was renamed, resized or saved again. No picture can be made from one."""

import cv2
import numpy as np

# Of 128 bits. Unrelated tiles differ in 64, give or take 6.
MAX_DIFFERING_BITS = 16
MAX_BAND_NEIGHBOURS = 64


def tile_fingerprints(tiles: np.ndarray) -> np.ndarray:
    """(n, 2) uint64: the signs of 128 middle spatial frequencies. Zero for a tile with nothing to recognise."""
    prints = np.zeros((len(tiles), 16), np.uint8)
    for index, tile in enumerate(tiles):
        grey = cv2.resize(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), (32, 32), interpolation=cv2.INTER_AREA)
        waves = cv2.dct(grey.astype(np.float32))[2:18, 2:10]
        if np.median(abs(waves)) > 1:
            prints[index] = np.packbits(waves > 0)
    return prints.view("<u8")


def any_alike(prints: np.ndarray, known: np.ndarray) -> bool:
    """Whether any of these tiles is one of the known ones."""
    known = known[known.any(axis=1)]
    return any(_same_tile(fingerprint, known).any() for fingerprint in prints[prints.any(axis=1)])


def alike_within(prints: np.ndarray) -> np.ndarray:
    """The pairs of indices that come from the same tile, without comparing all pairs.

    Copies differ in a few bits at most, so one of their eight 16-bit bands is the same, and sorting by
    that band brings them together.
    """
    informative = np.flatnonzero(prints.any(axis=1))
    pairs = [np.empty((0, 2), int)]
    for band in np.ascontiguousarray(prints[informative]).view("<u2").T:
        order = informative[np.lexsort((prints[informative, 0], band))]
        bands, ordered = np.sort(band), prints[order]
        for gap in range(1, MAX_BAND_NEIGHBOURS):
            near = np.flatnonzero(bands[gap:] == bands[:-gap])
            if not len(near):
                break
            near = near[_same_tile(ordered[near], ordered[near + gap])]
            pairs.append(np.sort(np.column_stack([order[near], order[near + gap]])))
    return np.unique(np.concatenate(pairs), axis=0)


def _same_tile(prints: np.ndarray, others: np.ndarray) -> np.ndarray:
    first, second = (np.bitwise_count(prints[..., word] ^ others[..., word]) for word in (0, 1))
    return first + second <= MAX_DIFFERING_BITS
