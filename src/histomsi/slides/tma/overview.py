"""A whole scan at low resolution, read without knowing its scale."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histomsi.slides.pyramid import open_pyramid
from histomsi.slides.quality import require_brightfield
from histomsi.slides.slide import Slide
from histomsi.slides.sources import as_unreadable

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
    with closing(open_pyramid(path)) as pyramid:
        downsample = max(max(pyramid.bounds[2:]) / OVERVIEW_PX, 1)
        image, _ = Slide(pyramid, NOMINAL_MPP).thumbnail(NOMINAL_MPP * downsample)
    require_brightfield(image)
    return Overview(image, downsample, np.array(pyramid.bounds[:2], float))
