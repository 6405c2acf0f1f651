"""Synthetic H&E: glands, stroma and lymphocytes drawn at random. For the demo and for comparing precisions."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np

from histomsi.files import atomic
from histomsi.slides.layout import TILE_PX
from histomsi.slides.stain import REFERENCE

MPP = 256 / TILE_PX
GLASS = 244


def draw_tissue(width: int, height: int, lymphocytes: float, rng: np.random.Generator) -> np.ndarray:
    """RGB tissue at `MPP`, with this many lymphocytes per mm² in it."""

    def clouds(size_px: float) -> np.ndarray:
        coarse = rng.standard_normal((int(height / size_px) + 2, int(width / size_px) + 2), np.float32)
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

    folds, swirls = clouds(rng.uniform(45, 80)), clouds(60)
    lumen, epithelium = folds > 1.0, (folds > -0.1) & (folds <= 1.0)
    fibres = np.sin(swirls * 25 + clouds(5))
    eosin = np.where(epithelium, 0.42, 0.4 + 0.14 * fibres) + 0.1 * clouds(2.5) + 0.07 * clouds(14)
    haematoxylin = np.where(epithelium, 0.38, 0.1).astype(np.float32)
    across_gland = np.degrees(np.arctan2(*np.gradient(folds)))
    kinds = [(epithelium, 9000, (4.4, 2.3), 0.95), (folds < -0.1, 1500, (4.5, 1.2), 1.0)]
    for home, per_mm2, axes, darkness in [*kinds, (~lumen, lymphocytes, (2.5, 2.4), 1.75)]:
        for y, x in rng.integers((height, width), size=(int(per_mm2 * width * height * (MPP / 1000) ** 2), 2)):
            if home[y, x]:
                nucleus = (float(x), float(y)), (2 * rng.uniform(0.8, 1.2) * axes[0], 2 * axes[1]), across_gland[y, x]
                cv2.ellipse(haematoxylin, nucleus, (darkness * rng.uniform(0.75, 1.25),), cv2.FILLED)
    haematoxylin *= 1 + 0.22 * clouds(1.5)
    amounts = np.dstack([haematoxylin, eosin]).clip(0) * ~lumen[..., None] * rng.uniform(0.8, 1.2, 2)
    light = cv2.GaussianBlur(GLASS * np.exp(-amounts @ REFERENCE.vectors), (0, 0), 0.55)
    return cv2.convertScaleAbs(light)


@cache
def probe_tiles() -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.stack([draw_tissue(TILE_PX, TILE_PX, rng.uniform(0, 4000), rng) for _ in range(32)])


def write_slide(path: Path, image: np.ndarray, mpp: float = MPP) -> None:
    """A tiled JPEG TIFF with a pyramid and a scale."""
    import tifffile

    with atomic(path) as partial, tifffile.TiffWriter(partial) as writer:
        for downsample in (1, 4):
            writer.write(
                cv2.resize(image, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 90},
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(downsample > 1),
                description="Synthetic tissue, drawn by histomsi",
                metadata=None,
            )
