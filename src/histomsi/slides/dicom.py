"""DICOM whole-slide images. A slide is a series, with a file for each level, label and overview."""

import logging
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from histomsi.errors import RegionError
from histomsi.slides.pyramid import DamagedPixels, Level, padded_with_white
from histomsi.slides.quality import require_rgb

_COPY_SERIES = "Copy the slide again, with all the files of its series in one folder"
_NO_REAL_SUFFIX = re.compile(r"(\.\d+)?")  # archives name files by a number, or by a dotted UID

for _library in ("wsidicom", "pydicom"):  # their warnings about damaged files would only repeat ours
    logging.getLogger(_library).addHandler(logging.NullHandler())


def is_dicom(file: Path) -> bool:
    if file.suffix.lower() in {".dcm", ".dicom"}:
        return True
    if _NO_REAL_SUFFIX.fullmatch(file.suffix) and file.name != "DICOMDIR" and file.is_file():
        with suppress(OSError), file.open("rb") as stream:
            return stream.read(132)[128:] == b"DICM"
    return False


def series_of(file: Path) -> list[Path]:
    """The files of its series, which lie in its folder."""
    return next((files for files in _series_in(file.parent).values() if file in files), [file])


def series_name(file: Path, *, beside_slides: bool) -> str | None:
    """What to call a file's series, or None if it has its folder to itself and so goes by the folder's name."""
    found = _series_in(file.parent)
    own = next((key for key, files in found.items() if file in files), None)
    if own and len(found) == 1 and not beside_slides:
        return None
    if own is None or len(found[own]) == 1:
        return file.stem if file.suffix.lower() in {".dcm", ".dicom"} else file.name
    uid, container = own
    return container if container and sum(other == container for _, other in found) == 1 else uid


def _series_in(folder: Path) -> dict[tuple[str, str], list[Path]]:
    return _read_series(folder, folder.stat().st_mtime_ns)


@lru_cache(maxsize=64)
def _read_series(folder: Path, modified: int) -> dict[tuple[str, str], list[Path]]:
    """By each series' UID and the identifier of its glass."""
    found = defaultdict(list)
    for file in filter(is_dicom, sorted(folder.glob("[!.]*"))):
        with suppress(Exception):  # a file with no readable header is a slide by itself, and is refused as one
            tags = _tags(file, "SeriesInstanceUID", "ContainerIdentifier")
            uid, container = str(tags.SeriesInstanceUID), str(tags.get("ContainerIdentifier") or "")
            found[_as_name(uid), _as_name(container)].append(file)
    return dict(found)


def _tags(file: Path, *names: str) -> Any:
    import pydicom

    return pydicom.dcmread(file, stop_before_pixels=True, specific_tags=list(names))


def _finest_width(files: list[Path]) -> int:
    headers = (_tags(file, "ImageType", "TotalPixelMatrixColumns") for file in files)
    return max(tags.TotalPixelMatrixColumns for tags in headers if "VOLUME" in tags.get("ImageType", ()))


def _as_name(text: str) -> str:
    return re.sub(r"[^\w .-]", "_", text).strip(". ")


class DicomPyramid:
    """For the series that OpenSlide refuses, such as those in JPEG without chroma subsampling."""

    def __init__(self, path: Path) -> None:
        from wsidicom import WsiDicom

        try:
            self._slide = WsiDicom.open(files := series_of(path))
        except Exception as error:  # a malformed file can make it raise anything
            raise RegionError("unreadable or truncated DICOM series, or no slide in it", _COPY_SERIES) from error
        self._levels = list(self._slide.levels)
        full = self._levels[0]
        self.levels = [Level(own.size.width, own.size.height, 2.0 ** (own.level - full.level)) for own in self._levels]
        self.mpp = (full.mpp.width, full.mpp.height) if full.mpp else None
        self.bounds = (0, 0, full.size.width, full.size.height)
        pixels = full.default_instance.image_data
        try:
            require_rgb(pixels.samples_per_pixel == 3, pixels.bits)
            if full.size.width < _finest_width(files):  # the library passes over a file that it can't open
                raise RegionError("unreadable or truncated DICOM series: its finest level is lost", _COPY_SERIES)
        except RegionError:
            self.close()
            raise

    def read(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        def inside(x: int, y: int, wide: int, tall: int) -> np.ndarray:
            try:
                return self._slide.read_region((x, y), self._levels[level].level, (wide, tall), as_array=True)
            except (OSError, ValueError, RuntimeError, EOFError) as error:
                raise DamagedPixels(str(error)) from error

        return padded_with_white(inside, self.levels[level], left, top, width, height)

    def close(self) -> None:
        self._slide.close()
