"""Finding the regions among a user's files: slides, folders of tiles and feature files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import openslide
from PIL import Image

from histomsi.cohort.ids import tcga_patient, tcga_slide
from histomsi.errors import InputError
from histomsi.slides.cut_tiles import MANIFEST, CutTiles
from histomsi.slides.feature_files import FeatureSource
from histomsi.slides.sources import Reading, SlideSource, TileSource
from histomsi.slides.store import MARKER
from histomsi.slides.tile_folders import MAX_TILE_PX, UNREADABLE, ReadyCutTiles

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
MAX_FILES = 20_000_000
_TIFF_TILE_WIDTH = 322
_FIELD_FOLDER = re.compile(r"[\d.]+um")


@dataclass(frozen=True)
class Region:
    name: str  # unique in a run, and safe as a file's name
    path: Path | None
    source: TileSource | FeatureSource


@dataclass
class _Found:
    path: Path
    stem: str
    source_kind: str
    files: list[Path] = field(default_factory=list)


def find_regions(inputs: Sequence[Path], reading: Reading, skip: Path | None = None) -> tuple[list[Region], list[str]]:
    """The regions, and notes on what was passed over. `skip` is the run's own output folder."""
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    named = set()
    for given in inputs:
        path = Path(os.path.abspath(given))  # noqa: PTH100 (resolving a link would change a slide's name)
        if not path.exists():
            raise InputError(f"There is no file or folder {given}.")
        named.add(path)
        for count, file in enumerate(_walk(path, skip) if path.is_dir() else [path]):
            if count > MAX_FILES:
                raise InputError(f"{given} holds over {MAX_FILES:,} files. Give its folders in several runs.")
            by_folder[file.parent].append(file)
    found: dict[tuple[Path, str, str], _Found] = {}
    passed_over: list[Path] = []
    for folder, files in by_folder.items():
        for file, place in _places(folder, list(dict.fromkeys(files)), named):
            if place is None:
                passed_over.append(file)
            else:
                found.setdefault(place, _Found(*place)).files.append(file)
    if not found:
        raise InputError(f"There are no slides, tiles or feature files in {', '.join(map(str, inputs))}.")
    entries = list(found.values())
    regions = [
        Region(name, entry.files[0] if entry.source_kind == "features" else entry.path, _source(entry, name, reading))
        for entry, name in zip(entries, _unique_names(entries), strict=True)
    ]
    notes = [
        f"Pictures beside slides aren't taken for tiles. Passed over: {len(passed_over)}, such as {file.name}."
        for file in passed_over[:1]
    ]
    return sorted(regions, key=lambda region: region.name), notes


def _walk(root: Path, skip: Path | None) -> Iterator[Path]:
    seen = {skip.resolve()} - {root.resolve()} if skip else set()
    for parent, folders, names in os.walk(root, followlinks=True):
        folder = Path(parent)
        if folder.resolve() in seen or MARKER in names:
            folders.clear()
            continue
        seen.add(folder.resolve())
        # The previews that a run leaves aren't tiles.
        unwanted = {"__MACOSX", *(["previews"] if "run.json" in names else [])}
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in unwanted)
        wanted = [MANIFEST] if MANIFEST in names else sorted(names)
        yield from (folder / name for name in wanted if not name.startswith("."))


def _places(folder: Path, files: list[Path], named: set[Path]) -> Iterator[tuple[Path, tuple[Path, str, str] | None]]:
    """For each file that matters, the path, stem and kind of its region; None for a picture that isn't a tile."""
    kinds = {file: _kind(file, file in named) for file in files}
    beside_slides = sum(kind == "slide" for kind in kinds.values())
    # A slide's thumbnail, label and macro photograph are a few; tiles are many.
    are_tiles = not beside_slides or sum(kind == "image" for kind in kinds.values()) > 4 * beside_slides + 4
    are_tiles &= not any(file.suffix.lower() in {".vms", ".vmu"} for file in files)
    series: dict[str, Path] = {}
    for file, kind in kinds.items():
        stem = re.sub(r"\.ome$", "", file.stem, flags=re.IGNORECASE)
        if kind == "slide":
            yield file, (file, stem, kind)
        elif kind == "dicom":
            first = series.setdefault(_dicom_series(file), file)
            yield file, (first, folder.name, "slide")
        elif kind == "manifest":
            yield file, (folder.parent, folder.parent.name, kind)
        elif kind == "features":
            home = folder.parent if _FIELD_FOLDER.fullmatch(folder.name) else folder
            yield file, (home / file.name, stem, kind)
        elif kind == "image" and (barcode := tcga_slide(file.name) or tcga_patient(file.name)) and are_tiles:
            yield file, (folder, barcode, kind)
        elif kind == "image" and file in named:
            yield file, (file, stem, kind)
        elif kind == "image":
            yield file, (folder, folder.name, kind) if are_tiles else None


def _kind(file: Path, is_named: bool) -> str | None:
    suffix = file.suffix.lower()
    if suffix in IMAGE_SUFFIXES or (suffix in TIFF_SUFFIXES and not is_named and _is_small_plain_tiff(file)):
        return "image"
    if file.name == MANIFEST:
        return "manifest"
    if is_named or suffix in SLIDE_SUFFIXES | TIFF_SUFFIXES | FOREIGN_SUFFIXES | {".dcm", ".h5"}:
        return {".dcm": "dicom", ".h5": "features"}.get(suffix, "slide")
    return None


def _is_small_plain_tiff(file: Path) -> bool:
    with suppress(*UNREADABLE), Image.open(file, formats=["TIFF"]) as image:
        return max(image.size) <= MAX_TILE_PX and _TIFF_TILE_WIDTH not in getattr(image, "tag_v2", ())
    return False


def _dicom_series(file: Path) -> str:
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(file) as slide:
        return slide.properties.get("dicom.SeriesInstanceUID", "")
    return ""


def _unique_names(entries: list[_Found]) -> list[str]:
    """Stems, lengthened by their folders where they clash: two patients may each have a slide1.svs."""
    names = [entry.stem for entry in entries]
    for depth in range(1, max(len(entry.path.parts) for entry in entries)):
        homes = defaultdict(set)
        for name, entry in zip(names, entries, strict=True):
            homes[name.casefold()].add(entry.path.parent)
        names = [
            "_".join([*entry.path.parts[1:-1][-depth:], entry.stem]) if len(homes[name.casefold()]) > 1 else name
            for name, entry in zip(names, entries, strict=True)
        ]
    # What still clashes lies in one folder, such as a.svs and a.ndpi.
    counts = Counter(name.casefold() for name in names)
    names = [
        name + entry.path.suffix if counts[name.casefold()] > 1 else name
        for name, entry in zip(names, entries, strict=True)
    ]
    seen: Counter[str] = Counter()
    for index, name in enumerate(names):
        seen[name.casefold()] += 1
        names[index] = f"{name}~{seen[name.casefold()]}" if seen[name.casefold()] > 1 else name
    return names


def _source(entry: _Found, name: str, reading: Reading) -> TileSource | FeatureSource:
    match entry.source_kind:
        case "slide":
            return SlideSource(entry.path, name, reading)
        case "manifest":
            return CutTiles(entry.files)
        case "features":
            return FeatureSource.of_files(entry.files)
    return ReadyCutTiles(entry.files, reading.mpp)
