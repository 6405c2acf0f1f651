"""The folders that STAMP, TRIDENT and CLAM write: which files are features, and which of them are one slide's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from histomsi.cohort.text import listing
from histomsi.errors import InputError, RegionError
from histomsi.slides.feature_files import describe_file
from histomsi.slides.other_tools import TRIDENT_ENCODER, TRIDENT_TILES

_FORMAT_FOLDER = re.compile(r"(h5|pt)_files")
_FIELD_FOLDER = re.compile(r"[\d.]+um")
_PICTURE_FOLDER = re.compile(r"thumbnails|contours|visuali[sz]ation|masks|stitches", re.IGNORECASE)


def holds_tools_pictures(folder: Path) -> bool:
    return bool(_PICTURE_FOLDER.fullmatch(folder.name))


def is_patch_file(file: Path) -> bool:
    if file.parent.name != "patches" and not file.stem.endswith("_patches"):
        return False
    import h5py

    with suppress(OSError), h5py.File(file) as opened:
        return "features" not in opened and "feats" not in opened
    return False


def feature_home(file: Path) -> Path:
    """Its folder, without the levels that only tell a format, an encoder or a field."""
    folder = file.parent
    if TRIDENT_ENCODER.fullmatch(folder.name) and TRIDENT_TILES.fullmatch(folder.parent.name):
        return folder.parent.parent
    return folder.parent if _FORMAT_FOLDER.fullmatch(folder.name) or _FIELD_FOLDER.fullmatch(folder.name) else folder


def without_twins(files: Sequence[Path]) -> list[Path]:
    """One slide's files, less those that repeat another's features with less said about them."""
    best: dict[Path, Path] = {}
    for file in sorted(files, key=lambda file: file.suffix.lower() not in {".h5", ".hdf5"}):
        best.setdefault(file.parent.parent if _FORMAT_FOLDER.fullmatch(file.parent.name) else file.parent, file)
    return list(best.values())


def require_one_set(slides: Iterable[Sequence[Path]]) -> None:
    """A slide's features from two encoders, or from two runs at one field, must not pass for two slides."""
    by_name = defaultdict(list)
    for files in slides:
        by_name[files[0].stem].append(files)
    for name, namesakes in by_name.items():
        every = [file for files in namesakes for file in files]
        if len(every) == 1:
            continue
        with suppress(RegionError):  # a damaged file is reported when it is read
            encoders = {describe_file(file).encoder for file in every}
            repeats = any(len({describe_file(file).field_um for file in files}) < len(files) for files in namesakes)
            if len(encoders) > 1 or repeats:
                folders = listing((Path(*file.parent.parts[-2:]) for file in every), most=4)
                raise InputError(f"There are several sets of features for {name!r}, in {folders}. Give one as INPUT.")
