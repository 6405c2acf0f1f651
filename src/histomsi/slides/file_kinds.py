"""Telling slides, tiles and feature files apart."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import openslide
from PIL import Image

from histomsi.slides.cut_tiles import MANIFEST
from histomsi.slides.pyramid import mpp_from_resolution
from histomsi.slides.slide import PLAUSIBLE_MPP
from histomsi.slides.tile_folders import MAX_TILE_PX, UNREADABLE

# A picture is an image that lies beside slides, such as a thumbnail.
Kind = Literal["slide", "dicom", "tile", "picture", "manifest", "features"]

SLIDE_SUFFIXES = {
    ".svs",
    ".ndpi",
    ".mrxs",
    ".scn",
    ".vms",
    ".vmu",
    ".bif",
    ".svslide",
    ".czi",
    ".avs",
    ".btf",
    ".qptiff",
}
# Not readable, but a user who gives one should be told so.
FOREIGN_SUFFIXES = {".isyntax", ".vsi", ".sdpc", ".kfb", ".jp2", ".lif", ".nd2"}
TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp"}
SPLIT_SLIDE_SUFFIXES = {".vms", ".vmu"}  # their pixels are in image files beside them
MAX_TILE_UM = 600
MOST_PICTURES_PER_SLIDE = 20
_TILE_WIDTH, _X_RESOLUTION, _RESOLUTION_UNIT = 322, 282, 296


def kinds_in_folder(files: Sequence[Path], named: Collection[Path]) -> dict[Path, Kind]:
    """The kind of each file that matters. The `named` ones were given one by one, so none of them is passed over."""
    kinds: dict[Path, Kind] = {}
    broken_tiffs = []
    for file in files:
        suffix = file.suffix.lower()
        if suffix in TIFF_SUFFIXES and file not in named:
            kinds[file] = (kind := _tiff_kind(file)) or "slide"
            broken_tiffs += [] if kind else [file]
        elif suffix in IMAGE_SUFFIXES:
            kinds[file] = "tile"
        elif file.name == MANIFEST:
            kinds[file] = "manifest"
        elif suffix in {".dcm", ".h5"}:
            kinds[file] = "dicom" if suffix == ".dcm" else "features"
        elif file in named or suffix in SLIDE_SUFFIXES | FOREIGN_SUFFIXES:
            kinds[file] = "slide"
    if sum(kind == "tile" and file.suffix.lower() in TIFF_SUFFIXES for file, kind in kinds.items()) > len(broken_tiffs):
        kinds |= dict.fromkeys(broken_tiffs, "tile")
    counts = Counter(kinds.values())
    slides = counts["slide"] + bool(counts["dicom"])
    has_split_slide = any(file.suffix.lower() in SPLIT_SLIDE_SUFFIXES for file in files)
    if has_split_slide or counts["tile"] <= MOST_PICTURES_PER_SLIDE * slides:
        kinds |= {file: "picture" for file, kind in kinds.items() if kind == "tile" and file not in named}
    return kinds


def companions(slide: Path) -> list[Path]:
    """The other files that hold a slide's pixels."""
    if slide.suffix.lower() == ".mrxs":
        return sorted(slide.with_suffix("").glob("*"))
    is_split = slide.suffix.lower() in SPLIT_SLIDE_SUFFIXES
    return sorted(file for file in slide.parent.iterdir() if file.name.startswith(slide.stem)) if is_split else []


def dicom_series(file: Path) -> str:
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(file) as slide:
        return slide.properties.get("dicom.SeriesInstanceUID", "")
    return ""


def _tiff_kind(file: Path) -> Kind | None:
    """A tile is small and untiled, and has no scale that says it is more. None if the file can't be opened so."""
    with suppress(*UNREADABLE), Image.open(file, formats=["TIFF"]) as image:
        tags = getattr(image, "tag_v2", {})
        resolution, unit = (
            float(tags.get(_X_RESOLUTION, 0)),
            {2: "inch", 3: "centimeter"}.get(tags.get(_RESOLUTION_UNIT, 2), ""),
        )
        mpp, _ = mpp_from_resolution(resolution, resolution, unit) or (0, 0)
        is_wide = mpp <= PLAUSIBLE_MPP[1] and mpp * max(image.size) > MAX_TILE_UM
        return "slide" if is_wide or max(image.size) > MAX_TILE_PX or _TILE_WIDTH in tags else "tile"
    return None
