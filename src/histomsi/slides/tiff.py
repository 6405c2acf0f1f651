"""Plain and OME TIFFs, decoded a stored tile at a time."""

import logging
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from histomsi.errors import RegionError
from histomsi.slides.pyramid import COPY_AGAIN, DamagedPixels, Level, mpp_from_resolution, on_white
from histomsi.slides.quality import GIVE_HE

CACHE_PIXELS = 16_000_000
MAX_SEGMENT_PIXELS = 100_000_000
OME_UNITS_UM = {"µm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}

# Its warnings about damaged files would only repeat ours.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffPyramid:
    def __init__(self, path: Path) -> None:
        try:
            self._file = tifffile.TiffFile(path)
        except (ValueError, struct.error) as error:
            raise RegionError(
                "unreadable file: not a slide format that can be read",
                f"{COPY_AGAIN}. If other programs open it, export it as a tiled TIFF",
            ) from error
        try:
            self._pages = _pyramid_pages(self._file)
            self.mpp = _scale(self._file, self._pages[0])
        except Exception:
            self.close()
            raise
        full = self._pages[0]
        self.levels = [Level(page.imagewidth, page.imagelength, _downsample(full, page)) for page in self._pages]
        self.bounds = (0, 0, full.imagewidth, full.imagelength)
        self._file.filehandle.set_lock(True)
        self._segment = lru_cache(max(CACHE_PIXELS // int(np.prod(_segment_shape(full))), 1))(self._decode)

    def read(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        page = self._pages[level]
        tall, wide = _segment_shape(page)
        right, bottom = min(left + width, page.imagewidth), min(top + height, page.imagelength)
        pixels = np.full((height, width, 3), 255, np.uint8)
        for y in range(max(top, 0) // tall * tall, bottom, tall):
            for x in range(max(left, 0) // wide * wide, right, wide):
                if (segment := self._segment(level, y // tall, x // wide)) is not None:
                    part = segment[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                    pixels[max(y - top, 0) :, max(x - left, 0) :][: part.shape[0], : part.shape[1]] = part
        return pixels

    def close(self) -> None:
        self._file.close()
        vars(self).pop("_segment", None)

    def _decode(self, level: int, row: int, column: int) -> np.ndarray | None:
        page = self._pages[level]
        tall, wide = _segment_shape(page)
        rows, columns = -(-page.imagelength // tall), -(-page.imagewidth // wide)
        planes = []
        for index in range(row * columns + column, len(page.dataoffsets), rows * columns):
            if not page.databytecounts[index]:
                return None
            with self._file.filehandle.lock:
                self._file.filehandle.seek(page.dataoffsets[index])
                stored = self._file.filehandle.read(page.databytecounts[index])
            # The JPEG decoder would paint the lost part of a tile grey without a word.
            if page.compression == tifffile.COMPRESSION.JPEG and b"\xff\xd9" not in stored:
                raise DamagedPixels("a JPEG tile has no end")
            try:
                planes.append(page.decode(stored, index, jpegtables=page.jpegtables)[0][0])
            except (ValueError, RuntimeError) as error:  # each codec has its own kind of RuntimeError
                raise DamagedPixels(str(error)) from error
        pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        return on_white(Image.fromarray(pixels)) if pixels.shape[2] == 4 else pixels


def _pyramid_pages(file: tifffile.TiffFile) -> list[Any]:
    images: list[Any] = [level.keyframe for series in file.series for level in series.levels]
    if not images or _is_truncated(file, images):
        raise RegionError("truncated file: it ends before its pixels do", COPY_AGAIN)
    full = max(images, key=lambda page: page.imagewidth * page.imagelength)
    decodes_to_rgb = full.photometric == tifffile.PHOTOMETRIC.RGB or full.compression == tifffile.COMPRESSION.JPEG
    if full.samplesperpixel not in {3, 4} or not decodes_to_rgb:
        raise RegionError(
            "not H&E: its pixels are grey levels or fluorescence channels, not RGB",
            GIVE_HE,
        )
    if full.dtype != np.uint8:
        raise RegionError(f"{full.bitspersample} bits a channel", "Export it as an 8-bit RGB TIFF")
    if np.prod(_segment_shape(full)) > MAX_SEGMENT_PIXELS:
        raise RegionError("too large to read: it is stored in one piece", "Export it as a tiled TIFF")
    # Labels and photographs of the glass are stored in strips, or have another shape.
    reduced = {
        page.imagewidth: page
        for page in images
        if page.is_tiled
        and page.imagewidth < full.imagewidth
        and (page.dtype, page.samplesperpixel) == (full.dtype, full.samplesperpixel)
        and abs(page.imagelength - full.imagelength * page.imagewidth / full.imagewidth) < 2 + page.imagelength / 500
    }
    return [full, *(reduced[width] for width in sorted(reduced, reverse=True))]


def _is_truncated(file: tifffile.TiffFile, images: list[Any]) -> bool:
    file.filehandle.seek(file.pages.next_page_offset or 0)
    (next_page,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
    ends = [np.max(np.add(page.dataoffsets, page.databytecounts)) for page in images]
    return bool(max(next_page, *ends, *(images[0].subifds or ())) > file.filehandle.size)


def _scale(file: tifffile.TiffFile, full: Any) -> tuple[float, float] | None:
    if file.ome_metadata:
        images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        for image in images if isinstance(images, list) else [images]:
            pixels = image["Pixels"]
            unit = OME_UNITS_UM.get(pixels.get("PhysicalSizeXUnit", "µm"))
            if pixels["SizeX"] == full.imagewidth and "PhysicalSizeX" in pixels and unit:
                return pixels["PhysicalSizeX"] * unit, pixels.get("PhysicalSizeY", pixels["PhysicalSizeX"]) * unit
    if "XResolution" not in full.tags or "YResolution" not in full.tags:
        return None
    x, y = (count / (per or np.inf) for count, per in (full.tags[f"{axis}Resolution"].value for axis in "XY"))
    return mpp_from_resolution(x, y, tifffile.RESUNIT(full.resolutionunit).name)


def _downsample(full: Any, page: Any) -> float:
    # A level's size is rounded, so a near-whole ratio is a whole one.
    ratio = full.imagewidth / page.imagewidth
    return float(round(ratio) if abs(full.imagewidth / round(ratio) - page.imagewidth) <= 1 else ratio)


def _segment_shape(page: Any) -> tuple[int, int]:
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
