"""Feature files of STAMP, TRIDENT and CLAM, and plain arrays.

Their features get a name such as `stamp:virchow2`, which no encoder of ours has: two tools pool, resize and
normalise differently under one encoder's name. All that a file or its folder tells of those is in the name.
"""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from histomsi.errors import RegionError

EXTRACT_AGAIN = "Extract its features again, or give the slide itself"
MAX_VALUES = 2_000_000_000
MAX_FIELD_UM = 100_000
STAMP_PX, STAMP_UM = 224, 256.0
TRIDENT_PX = 256
UM_PER_PX_AT_1X = 10  # nominal: 20x stands for 0.5 µm/px, whatever the scanner's own
TRIDENT_TILES = re.compile(r"([\d.]+)x_(\d+)px(_\d+px_overlap)?")
TRIDENT_ENCODER = re.compile(r"(slide_)?features_(.+)")
_STAMP_1_RELEASE = re.compile(r"^STAMP-extract-.*_")
_STAMP_1_FOLDER = re.compile(r"STAMP_macenko_.+")
_UNPICKLING = threading.Lock()


@dataclass(frozen=True)
class Description:
    encoder: str
    field_um: float | None = None
    um_per_unit: float | None = None  # of the coordinates

    def __post_init__(self) -> None:
        if self.field_um is not None and not 0 < self.field_um < MAX_FIELD_UM:
            raise RegionError(f"absurd scale: the file says that a tile is {self.field_um:g} µm wide", EXTRACT_AGAIN)


def is_other_tools(encoder: str) -> bool:
    return encoder.startswith(("stamp:", "trident:", "clam:", "npy:"))


def describe_hdf5(file: Any, path: Path) -> Description:
    if "feats" in file or "patch_embeddings" in file:
        return _describe_stamp(file, path)
    if "features" not in file:
        what = "the places of tiles, but no features" if "coords" in file else "an HDF5 file with no features"
        raise RegionError(what, "Give the folder of features, whose files have a dataset called feats or features")
    coords = file["coords"].attrs if "coords" in file else {}
    return describe_by_folder(path, {**coords, **file["features"].attrs}, pooled=file["features"].ndim == 1)


def describe_by_folder(path: Path, stated: Mapping[str, Any], *, pooled: bool = False) -> Description:
    """TRIDENT's features, or else CLAM's. What the file has `stated` outranks its folder's name."""
    tiles = TRIDENT_TILES.fullmatch(path.parent.parent.name)
    magnification = stated.get("target_magnification", tiles and tiles[1])
    pixels = stated.get("patch_size", tiles and tiles[2])
    folder = TRIDENT_ENCODER.fullmatch(path.parent.name) if magnification else None
    encoder = _text(stated.get("encoder", folder[2] if folder else "unnamed"))
    encoder += "+pooled" if pooled or (folder and folder[1]) else ""
    if not (magnification and pixels):
        return Description(f"{'npy' if path.suffix.lower() == '.npy' else 'clam'}:{encoder}")
    scanned_at = stated.get("level0_magnification")
    return Description(
        f"trident:{encoder}{_size(pixels, TRIDENT_PX)}",
        int(pixels) * UM_PER_PX_AT_1X / float(magnification),
        scanned_at and UM_PER_PX_AT_1X / float(scanned_at),
    )


def read_hdf5(file: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The features, and their coordinates in the file's own unit."""
    dataset = next(file[name] for name in ("feats", "patch_embeddings", "features") if name in file)
    _require_size(dataset.size)
    values, coords = dataset[()], file["coords"][()] if "coords" in file else None
    if "augmented" in file:  # early STAMP could add augmented copies after the tiles themselves
        plain = ~file["augmented"][()].astype(bool)
        return values[plain], coords[plain] if coords is not None and len(coords) == len(plain) else coords
    return values, coords


def read_array_file(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    _require_size(path.stat().st_size // 4)
    if path.suffix.lower() == ".npy":
        return np.load(path, allow_pickle=False), None
    import torch

    def as_array(stored: Any) -> np.ndarray:
        return stored.detach().float().numpy() if isinstance(stored, torch.Tensor) else np.asarray(stored)

    # TRIDENT pickles a NumPy array. These build one of numbers, and can run nothing else.
    rebuild = np.empty(0).__reduce__()[0]
    numbers = [type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")]
    allowed: list[Any] = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype, bytes]
    allowed += numbers
    with _UNPICKLING, torch.serialization.safe_globals(allowed):  # the list is the whole process's
        stored = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(stored, Mapping):
        return as_array(stored), None
    if "features" not in stored and "feats" not in stored:
        raise RegionError("a .pt file with no features", "Give a tensor with a row per tile, or move the file away")
    coords = stored.get("coords")
    return as_array(stored.get("features", stored.get("feats"))), None if coords is None else as_array(coords)


def corners_um(coords: np.ndarray, description: Description, field_um: float) -> np.ndarray:
    """CLAM's coordinates have no scale, so its usual step from one tile to the next is taken for one field."""
    if description.um_per_unit:
        return coords * description.um_per_unit
    steps = np.abs(np.diff(coords, axis=0)).max(axis=1)
    sizes, counts = np.unique(steps[steps > 0], return_counts=True)
    return coords * (field_um / sizes[counts.argmax()] if len(sizes) else 0)


def _describe_stamp(file: Any, path: Path) -> Description:
    attrs = file.attrs
    name = _STAMP_1_RELEASE.sub("", _text(attrs.get("extractor", "unnamed")))
    name += "".join(f"+{_text(attrs[key])}" for key in ("tile_extractor", "encoder") if key in attrs)
    if (level := _text(attrs.get("feat_type", "tile"))) != "tile":
        name += f"+{level}"
    if _STAMP_1_FOLDER.fullmatch(path.parent.name):
        name += "+macenko"
    name = f"stamp:{name}{_size(attrs.get('tile_size_px', STAMP_PX), STAMP_PX)}"
    in_um = _text(attrs.get("unit", "")) == "um"
    if field_um := attrs.get("tile_size_um", attrs.get("tile_size") if in_um else None):
        return Description(name, round(float(field_um), 3), 1.0)
    # The first layout counts pixels, of tiles that STAMP itself takes to be 256 µm wide.
    if "extractor" in attrs and "coords" in file and not (file["coords"][()] % STAMP_PX).any():
        return Description(name, STAMP_UM, STAMP_UM / STAMP_PX)
    return Description(f"{name}+unknown-scale")


def _size(pixels: Any, usual: int) -> str:
    return "" if int(pixels) == usual else f"@{int(pixels)}px"


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _require_size(values: int) -> None:
    if values > MAX_VALUES:
        raise RegionError(f"too large: over {MAX_VALUES:,} numbers in one feature file", "Give a file for each slide")
