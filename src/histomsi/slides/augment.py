"""Changes that another laboratory or scanner would make to a tile."""

import cv2
import numpy as np

from histomsi.slides.stain import REFERENCE, restain

_STAIN_BASIS = np.vstack([REFERENCE.vectors, np.cross(*REFERENCE.vectors)])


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
