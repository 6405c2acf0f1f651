"""Where a region's tiles come from. Everything after this treats the kinds alike."""

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histomsi.arrays import digest
from histomsi.errors import RegionError
from histomsi.slides.layout import TILE_PX, Layout
from histomsi.slides.pyramid import open_pyramid
from histomsi.slides.roi import read_roi
from histomsi.slides.slide import Slide
from histomsi.slides.survey import survey

SAMPLED_BYTES = 1 << 16
# A survey takes up to 300 MB, so their number mustn't grow with the number of cores.
_SURVEYS = threading.Semaphore(2)


@dataclass(frozen=True)
class Reading:
    """What the user says about reading slides."""

    mpp: float | None = None
    roi: Path | None = None  # a GeoJSON file, or a folder with one for each slide


class TileSource:
    """Pixels of one region. Methods raise RegionError, and `tile` raises DamagedPixels for a single bad tile."""

    def identity(self) -> str:
        """Changes whenever the tiles could."""
        raise NotImplementedError

    def survey(self, field_um: float) -> Layout:
        raise NotImplementedError

    def tile(self, layout: Layout, index: int) -> np.ndarray:
        raise NotImplementedError

    def known_tissue(self, layout: Layout) -> np.ndarray | None:
        """The tiles' class probabilities, if an earlier run left them."""
        return None

    def applied_stain(self, layout: Layout) -> str:
        return "none"

    def available(self, layout: Layout) -> np.ndarray:
        return np.arange(len(layout))

    def close(self) -> None:
        """Let go of open files. They are opened again if needed."""


class SlideSource(TileSource):
    def __init__(self, path: Path, name: str, reading: Reading) -> None:
        self._path = path
        self._mpp = reading.mpp
        self._roi = reading.roi / f"{name}.geojson" if reading.roi and reading.roi.is_dir() else reading.roi
        self._slide: Slide | None = None
        self._lock = threading.Lock()

    def identity(self) -> str:
        return digest(file_identity(self._path), self._mpp, self._roi and read_roi(self._roi))

    def survey(self, field_um: float) -> Layout:
        slide = self._open()
        slide.require_detail(field_um, TILE_PX)
        with _SURVEYS:
            return survey(slide, field_um, read_roi(self._roi) if self._roi else None)

    def tile(self, layout: Layout, index: int) -> np.ndarray:
        return self._open().tile(layout.corners[index], layout.field_um, TILE_PX)

    def close(self) -> None:
        if self._slide:
            self._slide.pyramid.close()
        self._slide = None

    def _open(self) -> Slide:
        with self._lock:
            if self._slide is None:
                pyramid = open_pyramid(self._path)
                try:
                    self._slide = Slide(pyramid, self._mpp)
                except RegionError:
                    pyramid.close()
                    raise
            return self._slide


def file_identity(path: Path) -> str:
    """Size, time and both ends of a file. Moving it keeps its identity; editing it doesn't."""
    try:
        status = path.stat()
        with path.open("rb") as file:
            ends = hashlib.sha256(file.read(SAMPLED_BYTES))
            file.seek(max(status.st_size - SAMPLED_BYTES, 0))
            ends.update(file.read())
    except OSError as error:
        raise RegionError(f"unreadable file ({error.strerror})", "Check the file and its permissions") from error
    return digest(status.st_size, status.st_mtime_ns, ends.hexdigest())
