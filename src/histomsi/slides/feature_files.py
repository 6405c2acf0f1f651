"""Features that were made earlier: the files that `embed` writes, in STAMP's layout, and arrays."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from histomsi import __version__
from histomsi.arrays import Arrays
from histomsi.errors import RegionError
from histomsi.files import atomic
from histomsi.slides.layout import EXPORT_FORMAT, TILE_PX, Layout, require_known_format
from histomsi.slides.quality import Quality

# The oldest STAMP that has this layout. STAMP refuses files that claim a version above its own.
STAMP_VERSION = "2.1.0"
EMBED_AGAIN = "Run embed on the slide again, or give the slide itself"


@dataclass(frozen=True)
class Features:
    layout: Layout
    values: np.ndarray  # a row for each of `tiles`
    tiles: np.ndarray  # indices into the layout
    fingerprints: np.ndarray
    tissue: np.ndarray | None = None  # a row for each tile of the layout
    quality: Quality | None = None
    encoder: str | None = None  # unknown for arrays
    stain: str | None = None


class FeatureSource:
    def __init__(self, read: Callable[[float], Features], fields: Callable[[], list[float]] = list) -> None:
        self._read = read
        self.fields = fields  # the tiles' widths in µm; none if the source doesn't say, and so fits any

    @classmethod
    def of_files(cls, paths: Sequence[Path]) -> "FeatureSource":
        """One region's files, for one field each."""
        return cls(
            lambda field_um: _read_field(paths, field_um),
            cache(lambda: [_read_file(path).layout.field_um for path in paths]),
        )

    @classmethod
    def of_array(cls, array: np.ndarray) -> "FeatureSource":
        return cls(cache(lambda field_um: _from_array(array, field_um)))

    def read(self, field_um: float) -> Features:
        features = self._read(field_um)
        require_finite(features.values)
        return features


def require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise RegionError("features that aren't finite numbers", "Make them again, with --precision fp32")


def write_feature_file(path: Path, features: Features) -> None:
    import h5py

    layout = features.layout.to_arrays()
    extras = {**layout.arrays, "tiles": features.tiles, "fingerprints": features.fingerprints}
    quality = features.quality and features.quality.model_dump()
    with atomic(path) as partial, h5py.File(partial, "w") as file:
        file.create_dataset("feats", data=features.values.astype(np.float16), fletcher32=True)
        file["coords"] = features.layout.placed_corners()[features.tiles].astype(np.float32)
        file.attrs.update(stamp_version=STAMP_VERSION, extractor=features.encoder, unit="um", feat_type="tile")
        file.attrs.update(tile_size_um=features.layout.field_um, tile_size_px=TILE_PX, code_hash=__version__)
        ours = file.create_group("histomsi")
        ours.attrs["header"] = json.dumps(
            {**layout.header, "format": EXPORT_FORMAT, "stain": features.stain, "quality": quality}
        )
        ours.update(extras if features.tissue is None else extras | {"tissue": features.tissue})


def is_others_feature_file(path: Path) -> bool:
    if not path.exists():
        return False
    import h5py

    with suppress(OSError), h5py.File(path) as file:
        return "histomsi" not in file
    return False  # it is damaged, so it holds nothing to lose


def _read_field(paths: Sequence[Path], field_um: float) -> Features:
    fields = []
    for path in paths:
        features = _read_file(path)
        if features.layout.field_um == field_um:
            return features
        fields.append(f"{features.layout.field_um:g}")
    raise RegionError(f"features of {', '.join(fields)} µm tiles, where {field_um:g} µm are needed", EMBED_AGAIN)


def _read_file(path: Path) -> Features:
    import h5py

    try:
        with h5py.File(path) as file:
            if "histomsi" not in file:
                raise RegionError("a feature file that histomsi didn't write", EMBED_AGAIN)
            header = json.loads(file["histomsi"].attrs["header"])
            require_known_format(header)
            extras: Mapping[str, np.ndarray] = {name: dataset[()] for name, dataset in file["histomsi"].items()}
            features = Features(
                Layout.from_arrays(Arrays(extras, header)), file["feats"][()], extras["tiles"], extras["fingerprints"]
            )
            quality = header["quality"] and Quality(**header["quality"])
            made_by = {"encoder": file.attrs["extractor"], "stain": header["stain"]}
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise RegionError("damaged or truncated feature file", EMBED_AGAIN) from error
    if len(features.values) != len(features.tiles):
        raise RegionError("a feature file whose rows were changed", EMBED_AGAIN)
    return replace(features, tissue=extras.get("tissue"), quality=quality, **made_by)


def _from_array(array: np.ndarray, field_um: float) -> Features:
    values = np.atleast_2d(array)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "fiu":
        raise RegionError(f"an array of shape {values.shape} and type {values.dtype}", "Give numbers, a row per tile")
    # A row of one repeated value is padding, which different patients may share.
    hashes = b"".join(
        hashlib.blake2b(row.tobytes(), digest_size=16).digest() if np.ptp(row) else bytes(16)
        for row in values.astype(np.float32)
    )
    fingerprints = np.frombuffer(hashes, "<u8").reshape(-1, 2)
    return Features(Layout.unplaced(field_um, len(values)), values, np.arange(len(values)), fingerprints)
