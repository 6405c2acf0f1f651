"""Fields with annotated nuclei, in CoNSeP's or PanNuke's layout. Both are at 0.25 µm/px."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import loadmat, matlab

from histomsi.errors import InputError
from histomsi.networks.nucleus_models import INFLAMMATORY, MESENCHYMAL, NEOPLASTIC, NON_NEOPLASTIC, OTHER
from histomsi.slides.file_kinds import IMAGE_SUFFIXES, TIFF_SUFFIXES
from histomsi.slides.pyramid import DamagedPixels
from histomsi.slides.tile_folders import UNREADABLE, read_image
from histomsi.stats.segmentation import Instances

# CoNSeP's types 1 to 7, of which the last three are fibroblast, muscle and endothelium; and PanNuke's channels.
CONSEP_TYPES = (OTHER, INFLAMMATORY, NON_NEOPLASTIC, NEOPLASTIC, MESENCHYMAL, MESENCHYMAL, MESENCHYMAL)
PANNUKE_TYPES = (NEOPLASTIC, INFLAMMATORY, MESENCHYMAL, OTHER, NON_NEOPLASTIC)
ABOUT = {
    CONSEP_TYPES: "CoNSeP has no class for necrotic nuclei alone, so “other” also holds mitotic and unclear ones.",
    PANNUKE_TYPES: "In PanNuke, “other” means dead nuclei.",
}
MAX_FIELD_PX = 2048


@dataclass(frozen=True)
class Field:
    name: str  # its path within the data's folder, without a suffix
    pixels: np.ndarray
    nuclei: Instances
    about: str  # what its types mean


def read_fields(folder: Path) -> list[Field]:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    paths = sorted(path for path in folder.rglob("*") if not path.name.startswith("."))
    fields = [field for path in paths if path.name == "images.npy" for field in _pannuke(folder, path)]
    images = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES | TIFF_SUFFIXES]
    fields += [_consep(folder, path) for path in images if path.parent.name.lower() == "images"]
    if not fields:
        raise InputError(
            f"{folder} holds no annotated fields. It needs CoNSeP's Images/ and Labels/, or images/, instances/ and "
            "types/, or PanNuke's images.npy and masks.npy."
        )
    return fields


def _consep(folder: Path, image: Path) -> Field:
    home = image.parents[1]
    with _reading(image):
        if (labels := home / "Labels" / f"{image.stem}.mat").exists():
            contents = loadmat(labels)
            instances, types = contents["inst_map"], contents["type_map"]
        else:
            instances, types = (_label_image(home / part / f"{image.stem}.png") for part in ("instances", "types"))
        name = (home / image.stem).relative_to(folder) if home.is_relative_to(folder) else Path(image.stem)
        return _field(name.as_posix(), read_image(image), instances, types, CONSEP_TYPES)


def _pannuke(folder: Path, images: Path) -> Iterator[Field]:
    place = images.relative_to(folder)
    # As published: Fold 1/images/fold1/images.npy, and Fold 1/masks/fold1/masks.npy.
    masks = folder.joinpath(*(part.replace("images", "masks").replace("Images", "Masks") for part in place.parts))
    with _reading(images):
        stacks = np.load(images, mmap_mode="r"), np.load(masks, mmap_mode="r")
        for index, (pixels, channels) in enumerate(zip(*stacks, strict=True)):
            # Each channel numbers its own nuclei, and the sixth is the background.
            numbers = channels[..., :5]
            types = numbers.argmax(axis=2)
            instances = np.where(numbers.any(axis=2), 5 * numbers.max(axis=2) + types, 0)
            name = (place.parent / str(index)).as_posix()
            yield _field(name, np.array(pixels, np.uint8), instances, types + 1, PANNUKE_TYPES)


def _field(name: str, pixels: np.ndarray, instances: np.ndarray, types: np.ndarray, coding: tuple[int, ...]) -> Field:
    if not pixels.shape == (*instances.shape, 3) == (*types.shape, 3):
        raise ValueError("the image and its labels differ in size or channels")
    if max(pixels.shape) > MAX_FIELD_PX:
        raise ValueError(f"it is over {MAX_FIELD_PX} px wide")
    inside = instances > 0
    _, first, numbers = np.unique(instances[inside], return_index=True, return_inverse=True)
    codes = types[inside][first].astype(int)
    if not np.isin(codes, range(1, len(coding) + 1)).all():
        raise ValueError(f"a nucleus has a type that isn't one of 1 to {len(coding)}")
    labels = np.zeros(instances.shape, np.uint16)
    labels[inside] = numbers + 1
    return Field(name, pixels, Instances(labels, np.array(coding)[codes - 1]), ABOUT[coding])


def _label_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*UNREADABLE, DamagedPixels, KeyError, EOFError, matlab.MatReadError) as error:
        raise InputError(f"{path} or its labels can't be used ({error}). Correct it, or move it away.") from error
