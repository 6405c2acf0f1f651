"""Augmentations: the two papers', and the changes that another laboratory, scanner or tile grid would make."""

from typing import Literal

import cv2
import numpy as np

from histomsi.slides.stain import REFERENCE, restain

_STAIN_BASIS = np.vstack([REFERENCE.vectors, np.cross(*REFERENCE.vectors)])
_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])

Augmentation = Literal["laboratory", "xdeep", "idars"]


def augmented_view(tiles: np.ndarray, view: int, seeds: np.ndarray, kind: Augmentation = "laboratory") -> np.ndarray:
    changed = np.empty_like(tiles)
    for index, seed in enumerate(seeds.tolist()):
        rng = np.random.default_rng([view, *seed])
        changed[index] = AUGMENTATIONS[kind](
            _regridded(tiles, index, rng) if moves_grid(view, kind) else tiles[index], rng
        )
    return changed


def moves_grid(view: int, kind: Augmentation) -> bool:
    """Such a view mixes neighbouring tiles. The others change only how each tile looks."""
    return kind == "laboratory" and view % 2 == 0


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


def xdeep_augment(tile: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A dihedral flip half of the time, a turn of up to 90°, a perspective warp of up to 0.2, and hue within 0.15."""
    if rng.random() < 0.5:
        tile = np.rot90(tile, int(rng.integers(4)))[:: rng.choice([1, -1])]
    across, down = rng.uniform(-0.2, 0.2, 2)
    corners = _CORNERS * (1 + _CORNERS[:, ::-1] * [across, down])
    hsv = cv2.cvtColor(_warped(tile, corners, rng.uniform(-90, 90)), cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(256 * rng.uniform(-0.15, 0.15)) % 256)  # hue is a circle, and so is uint8
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def idars_augment(tile: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Flips, a turn of up to 15°, and a centre, random or resized crop of the kind that takes 224 of 256 pixels."""
    crop = rng.choice(["centre", "random", "resized"])
    size = np.full(2, 224 / 256)
    if crop == "resized":
        size = np.minimum(np.sqrt(rng.uniform(0.5, 1) * (4 / 3) ** (rng.uniform(-1, 1) * np.array([1, -1]))), 1)
    centre = (crop != "centre") * rng.uniform(-1, 1, 2) * (1 - size)
    return _warped(tile, centre + _CORNERS * size * rng.choice([1, -1], 2), rng.uniform(-15, 15))


AUGMENTATIONS = {"laboratory": augment, "xdeep": xdeep_augment, "idars": idars_augment}


def _warped(tile: np.ndarray, corners: np.ndarray, degrees: float) -> np.ndarray:
    """The part within `corners`, once turned. The tile spans -1 to 1, and is mirrored beyond that."""
    turned = corners @ cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]
    source, target = (((points + 1) * len(tile) / 2 - 0.5).astype(np.float32) for points in (turned, _CORNERS))
    matrix = cv2.getPerspectiveTransform(source, target)
    return cv2.warpPerspective(np.ascontiguousarray(tile), matrix, tile.shape[:2], borderMode=cv2.BORDER_REFLECT)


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
