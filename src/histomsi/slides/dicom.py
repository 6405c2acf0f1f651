"""DICOM whole-slide images. A slide is a series, with a file for each level, label and overview."""

import logging
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from histomsi.errors import RegionError
from histomsi.slides.pyramid import DamagedPixels, Level, padded_with_white
from histomsi.slides.quality import require_rgb

SUFFIXES = {".dcm", ".dicom"}
_COPY_SERIES = "Copy the slide again, with all the files of its series in one folder"
_NO_REAL_SUFFIX = re.compile(r"(\.\d+)?")  # archives name files by a number, or by a dotted UID

for _library in ("wsidicom", "pydicom"):  # their warnings about damaged files would only repeat ours
    logging.getLogger(_library).addHandler(logging.NullHandler())


def is_dicom(file: Path) -> bool:
    if file.suffix.lower() in SUFFIXES:
        return True
    if _NO_REAL_SUFFIX.fullmatch(file.suffix) and file.name != "DICOMDIR" and file.is_file():
        with suppress(OSError), file.open("rb") as stream:
            return stream.read(132)[128:] == b"DICM"
    return False


@dataclass(frozen=True)
class _Series:
    files: list[Path]
    name: str
    is_alone: bool  # in its folder


def series_of(file: Path) -> list[Path]:
    """The files of its series, which lie in its folder."""
    return _series(file).files


def series_name(file: Path, *, beside_slides: bool) -> str | None:
    """What to call a file's series, or None if it has its folder to itself and so goes by the folder's name."""
    series = _series(file)
    return None if series.is_alone and not beside_slides else series.name


def _series(file: Path) -> _Series:
    """A file with no readable header is a slide by itself, and is refused as one."""
    return _series_in(file.parent, file.parent.stat().st_mtime_ns).get(file) or _Series([file], _stem(file), False)


@lru_cache(maxsize=64)
def _series_in(folder: Path, modified: int) -> dict[Path, _Series]:
    by_uid, glasses = defaultdict(list), {}
    for file in filter(is_dicom, sorted(folder.glob("[!.]*"))):
        with suppress(Exception):  # a malformed file can make it raise anything
            tags = _tags(file, "SeriesInstanceUID", "ContainerIdentifier")
            uid = str(tags.SeriesInstanceUID)
            glasses[uid] = _as_name(str(tags.get("ContainerIdentifier") or ""))
            by_uid[uid].append(file)
    counts = Counter(glasses.values())
    found: dict[Path, _Series] = {}
    for uid, files in by_uid.items():
        glass = glasses[uid] if counts[glasses[uid]] == 1 else ""
        name = _stem(files[0]) if len(files) == 1 else glass or _as_name(uid)
        found |= dict.fromkeys(files, _Series(files, name, len(by_uid) == 1))
    return found


def _stem(file: Path) -> str:
    return file.stem if file.suffix.lower() in SUFFIXES else file.name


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
