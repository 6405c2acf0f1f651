"""Changes that another laboratory, scanner or tile grid would make to a tile."""

import cv2
import numpy as np

from histomsi.slides.stain import REFERENCE, restain

_STAIN_BASIS = np.vstack([REFERENCE.vectors, np.cross(*REFERENCE.vectors)])


def augmented_view(tiles: np.ndarray, view: int, seeds: np.ndarray) -> np.ndarray:
    """Odd views change how each tile looks. Even ones also move the grid, so they mix neighbouring tiles."""
    changed = np.empty_like(tiles)
    for index, seed in enumerate(seeds.tolist()):
        rng = np.random.default_rng([view, *seed])
        changed[index] = augment(_regridded(tiles, index, rng) if moves_grid(view) else tiles[index], rng)
    return changed


def moves_grid(view: int) -> bool:
    return view % 2 == 0


def augment(tile: np.ndarray, rng: np.random.Generator, stain_spread: float = 0.12) -> np.ndarray:
    """Turn or mirror the tile, and change its stains, its focus and its compression."""
    tile = np.ascontiguousarray(np.rot90(tile, int(rng.integers(4)))[:: rng.choice([1, -1])])
    amounts = np.exp(rng.normal(0, stain_spread, 3))
    hues = _STAIN_BASIS + rng.normal(0, stain_spread / 6, (3, 3))
    tile = restain(tile, np.linalg.inv(_STAIN_BASIS) * amounts @ hues)
    focus = rng.random()
    if focus < 0.55:
        tile = cv2.GaussianBlur(tile, (0, 0), rng.uniform(0.3, 0.8))
    elif focus < 0.75:
        tile = cv2.addWeighted(tile, 1.5, cv2.GaussianBlur(tile, (0, 0), 1), -0.5, 0)
    if rng.random() < 0.5:
        jpeg = cv2.imencode(".jpg", tile[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))])[1]
        tile = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))
    return tile


def _regridded(tiles: np.ndarray, index: int, rng: np.random.Generator) -> np.ndarray:
    """A window across four tiles, sometimes with the section's edge in it. Glass would otherwise read as mucin."""
    side = tiles.shape[1]
    four = tiles[(index + np.arange(4) * (rng.random() < 0.7)) % len(tiles)]
    top, left = rng.integers(side, size=2) * (rng.random() < 0.85)
    tile = np.vstack([np.hstack([*four[:2]]), np.hstack([*four[2:]])])[top : top + side, left : left + side]
    return with_edge(tile, rng) if rng.random() < 0.35 else tile


def with_edge(tile: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The tile at the edge of a section, with glass on up to half of it."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.integers(4) * np.pi / 2
    y, x = np.indices(tile.shape[:2]) / len(tile) - 0.5
    beyond = x * np.cos(angle) + y * np.sin(angle) > rng.uniform(0, 0.45)
    return np.where(beyond[..., None], np.uint8(rng.integers(232, 252)), tile)
