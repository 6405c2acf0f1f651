"""A whole scan at low resolution, read without knowing its scale."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histomsi.errors import RegionError
from histomsi.slides.file_kinds import IMAGE_SUFFIXES
from histomsi.slides.pyramid import COPY_AGAIN, DamagedPixels, open_pyramid
from histomsi.slides.quality import require_brightfield
from histomsi.slides.slide import Slide, resized
from histomsi.slides.sources import as_unreadable
from histomsi.slides.tile_folders import read_image

OVERVIEW_PX = 2048
NOMINAL_MPP = 0.25  # cancels out


@dataclass(frozen=True)
class Overview:
    image: np.ndarray
    downsample: float
    corner: np.ndarray  # of the scanned area, in level-0 pixels: QuPath's (0, 0)

    def to_level_0(self, points: np.ndarray) -> np.ndarray:
        return points * self.downsample + self.corner

    def from_level_0(self, points: np.ndarray) -> np.ndarray:
        return (points - self.corner) / self.downsample


@as_unreadable()
def read_overview(path: Path) -> Overview:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        try:
            image = read_image(path)
        except DamagedPixels as error:
            raise RegionError(f"unreadable file ({error})", COPY_AGAIN) from error
        downsample = max(max(image.shape) / OVERVIEW_PX, 1)
        overview = Overview(
            resized(image, *(round(s / downsample) for s in image.shape[1::-1])), downsample, np.zeros(2)
        )
    else:
        with closing(open_pyramid(path)) as pyramid:
            downsample = max(max(pyramid.bounds[2:]) / OVERVIEW_PX, 1)
            image, _ = Slide(pyramid, NOMINAL_MPP).thumbnail(NOMINAL_MPP * downsample)
            overview = Overview(image, downsample, np.array(pyramid.bounds[:2], float))
    require_brightfield(overview.image)
    return overview
