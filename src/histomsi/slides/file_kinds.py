"""Telling slides, tiles and feature files apart."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from PIL import Image

from histomsi.slides.cut_tiles import MANIFEST
from histomsi.slides.dicom import is_dicom, series_of
from histomsi.slides.feature_folders import holds_tools_pictures, is_patch_file
from histomsi.slides.plain_images import open_plain_image
from histomsi.slides.pyramid import mpp_from_resolution
from histomsi.slides.slide import PLAUSIBLE_MPP
from histomsi.slides.tile_folders import MAX_TILE_PX, UNREADABLE

# A picture is an image that lies beside slides or features, such as a thumbnail.
# A patch file has the places of another tool's tiles, and no features.
Kind = Literal["slide", "dicom", "tile", "picture", "manifest", "features", "patches"]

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
    ".tf2",
    ".tf8",
    ".qptiff",
    ".jp2",
}
# Not readable, but a user who gives one should be told so.
FOREIGN_SUFFIXES = {".isyntax", ".vsi", ".sdpc", ".kfb", ".lif", ".nd2"}
TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp"}
HDF5_SUFFIXES = {".h5", ".hdf5"}
ARRAY_SUFFIXES = {".pt", ".npy"}
SPLIT_SLIDE_SUFFIXES = {".vms", ".vmu"}  # their pixels are in image files beside them
MAX_TILE_UM = 600
MOST_PICTURES_PER_SLIDE = 20
_TILE_WIDTH, _X_RESOLUTION, _RESOLUTION_UNIT = 322, 282, 296
_PICTURE_WORD = re.compile(r"(?<![a-z])(thumb(nail)?|label|macro|overview|preview|mask|heatmap)(?![a-z])", re.I)


def kinds_in_folder(files: Sequence[Path], named: Collection[Path]) -> dict[Path, Kind]:
    """The kind of each file that matters. The `named` ones were given one by one, so none of them is passed over."""
    kinds = _own_kinds(files, named)
    if any(file.suffix.lower() in SPLIT_SLIDE_SUFFIXES for file in files) or (
        files[0].parent not in named and holds_tools_pictures(files[0].parent)
    ):
        return _as_pictures(kinds, kinds, named)
    # An array may be a tile's mask, so beside pixels it counts only if it was named.
    if not {"slide", "dicom", "tile"}.isdisjoint(kinds.values()):
        kinds = {f: kind for f, kind in kinds.items() if f in named or f.suffix.lower() not in ARRAY_SUFFIXES}
    images = [file for file in kinds if file.suffix.lower() in IMAGE_SUFFIXES]
    featured = {file.stem for file, kind in kinds.items() if kind == "features"}
    kinds = _as_pictures(kinds, (image for image in images if image.stem in featured), named)

    stems = featured | {file.stem for file, kind in kinds.items() if kind == "slide"}
    large = _large_images(images)
    is_among_tiles = sum(not _PICTURE_WORD.search(image.stem) for image in images) > 3 * len(large)
    for image in large:
        is_picture = is_among_tiles or _PICTURE_WORD.search(image.stem) or stems.intersection(_beginnings(image.name))
        kinds[image] = "picture" if is_picture and image not in named else "slide"
    counts = Counter(kinds.values())
    is_among_slides = counts["tile"] <= MOST_PICTURES_PER_SLIDE * (counts["slide"] + bool(counts["dicom"]))
    return _as_pictures(kinds, kinds, named) if is_among_slides else kinds


def companions(slide: Path) -> list[Path]:
    """The other files that hold a slide's pixels."""
    if is_dicom(slide):
        return [file for file in series_of(slide) if file != slide]
    if slide.suffix.lower() == ".mrxs":
        return sorted(slide.with_suffix("").glob("*"))
    is_split = slide.suffix.lower() in SPLIT_SLIDE_SUFFIXES
    return sorted(file for file in slide.parent.iterdir() if file.name.startswith(slide.stem)) if is_split else []


def _own_kinds(files: Sequence[Path], named: Collection[Path]) -> dict[Path, Kind]:
    """What each file is taken for by itself, with every plain image a tile."""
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
        elif suffix in HDF5_SUFFIXES | ARRAY_SUFFIXES:
            kinds[file] = "patches" if file not in named and is_patch_file(file) else "features"
        elif is_dicom(file):
            kinds[file] = "dicom"
        elif file in named or suffix in SLIDE_SUFFIXES | FOREIGN_SUFFIXES:
            kinds[file] = "slide"
    if sum(kind == "tile" and file.suffix.lower() in TIFF_SUFFIXES for file, kind in kinds.items()) > len(broken_tiffs):
        kinds |= dict.fromkeys(broken_tiffs, "tile")
    return kinds


def _as_pictures(kinds: dict[Path, Kind], files: Iterable[Path], named: Collection[Path]) -> dict[Path, Kind]:
    return kinds | {file: "picture" for file in files if kinds[file] == "tile" and file not in named}


def _large_images(images: Sequence[Path]) -> list[Path]:
    def is_large(file: Path) -> bool:
        if (image := open_plain_image(file)) is None:
            return False
        with image:
            return max(image.size) > MAX_TILE_PX

    def size(file: Path) -> int:
        return file.stat().st_size if file.exists() else 0

    # Opening every file of a folder of tiles would be slow, and its largest tells enough.
    is_tile_folder = len(images) > MOST_PICTURES_PER_SLIDE and not is_large(max(images, key=size))
    return [] if is_tile_folder else list(filter(is_large, images))


def _beginnings(name: str) -> list[str]:
    """a_b.png begins with a and with a_b."""
    return [name[: cut.start()] for cut in re.finditer(r"[\W_]", name)]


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
