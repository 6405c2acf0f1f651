"""Zeiss CZI files that OpenSlide refuses, such as those in JPEG XR. They need the extra `czi`."""

import threading
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from histomsi.errors import RegionError
from histomsi.slides.pyramid import COPY_AGAIN, DamagedPixels, Level
from histomsi.slides.quality import require_rgb

# The library shrinks by skipping pixels. That will do for an overview, but tiles are read at full resolution.
OVERVIEW_DOWNSAMPLE = 16
CACHE_BYTES = 100_000_000


class CziPyramid:
    def __init__(self, path: Path) -> None:
        try:
            from pylibCZIrw import czi
        except ImportError as error:
            raise RegionError("a CZI file that needs Zeiss's reader", 'Run pip install "histomsi[czi]"') from error
        try:
            self._file = czi.CziReader(str(path), cache_options=czi.CacheOptions(max_memory_usage=CACHE_BYTES))
            metadata, pixel_type = ElementTree.fromstring(self._file.raw_metadata), self._file.get_channel_pixel_type(0)
        except (RuntimeError, ElementTree.ParseError) as error:
            raise RegionError(f"unreadable or truncated file ({error})", COPY_AGAIN) from error
        try:
            require_rgb(pixel_type.startswith("Bgr"), 8 if pixel_type == "Bgr24" else 16)
        except RegionError:
            self.close()
            raise
        # Its coordinates are the stage's, and QuPath counts from the corner of what was scanned.
        self._left, self._top, width, height = self._file.total_bounding_rectangle_no_pyramid
        self.levels = [Level(-(-width // step), -(-height // step), step) for step in (1, OVERVIEW_DOWNSAMPLE)]
        self.bounds = (0, 0, width, height)
        x, y = (float(metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0) for axis in "XY")
        self.mpp = (x * 1e6, y * 1e6) if x and y else None
        self._lock = threading.Lock()

    def read(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        step = int(self.levels[level].downsample)
        window = (self._left + left * step, self._top + top * step, width * step, height * step)
        try:
            with self._lock:
                pixels = self._file.read(window, zoom=1 / step, background_pixel=(1, 1, 1))
        except RuntimeError as error:
            raise DamagedPixels(str(error)) from error
        return np.ascontiguousarray(pixels[..., ::-1])

    def close(self) -> None:
        self._file.close()
