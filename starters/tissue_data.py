"""Labelled crops for the tissue filter, from four sources that are made to look alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from histomsi.networks.tissue_filter import CROP_PX, CROP_STARTS
from histomsi.slides.augment import augment, with_edge
from histomsi.slides.layout import TILE_PX
from histomsi.slides.slide import resized
from histomsi.slides.stain import Stains, density_map, estimate_stains, restain
from histomsi.slides.tile_folders import read_image

# Its DEBRIS holds mucin too, and its COMPLEX is stroma with tumour cells, so neither is used.
KATHER_2016 = {"ADIPOSE": "ADI", "EMPTY": "BACK", "LYMPHO": "LYM", "MUCOSA": "NORM", "STROMA": "STR", "TUMOR": "TUM"}
KATHER_2016_PX = 65  # 74 µm at the filter's scale
CROPS_PER_IMAGE = {"ADI": 8, "BACK": 8, "NORM": 64}
SOURCES = ("tcga", "nct", "kather2016", "consep")


@dataclass(frozen=True)
class Picture:
    source: str
    group: str  # pictures of a group are held out together
    pixels: np.ndarray  # at the filter's scale
    label: str | None
    nuclei: np.ndarray | None = None  # CoNSeP's map of nucleus types


def pictures(data: Path) -> Iterator[Picture]:
    for path in sorted(data.glob("tcga/tiles/*/*.jpg")):
        yield Picture("tcga", path.parent.name, read_image(path), "TUM")
    for path in sorted(data.glob("tissue/*/*/*.jpg")):
        label, pixels = path.parent.name, read_image(path)
        if path.parents[1].name != "kather2016":
            yield Picture("nct", path.name, resized(pixels, CROP_PX, CROP_PX), label)
        elif label in KATHER_2016:
            yield Picture("kather2016", path.name, resized(pixels, KATHER_2016_PX, KATHER_2016_PX), KATHER_2016[label])
    for path in sorted(data.glob("consep/images/*.jpg")):
        pixels = resized(read_image(path), TILE_PX, TILE_PX)
        types = cv2.imread(str(data / "consep/types" / f"{path.stem}.png"), cv2.IMREAD_GRAYSCALE)
        nuclei = cv2.resize(types, (TILE_PX, TILE_PX), interpolation=cv2.INTER_NEAREST)
        yield Picture("consep", path.name, pixels, class_from_nuclei(pixels, nuclei, nuclei), nuclei)


def class_from_nuclei(pixels: np.ndarray, nuclei: np.ndarray, whole_field: np.ndarray) -> str | None:
    """The tissue class that CoNSeP's nucleus types imply, or None where they leave it open."""
    _, _, inflammatory, _, malignant, fibroblast, muscle, _ = np.bincount(nuclei.ravel(), minlength=8) / nuclei.size
    if malignant > 0.002:
        return "TUM" if malignant > 0.06 else None
    if np.mean(whole_field == 3) > 0.03:  # the lamina propria between healthy glands is mucosa too
        return "NORM"
    if inflammatory > 0.1:
        return "LYM"
    if muscle > max(0.01, 2 * fibroblast):
        return "MUS"
    if fibroblast > max(0.015, 2 * muscle):
        return "STR"
    return "ADI" if np.mean(nuclei > 0) < 0.01 and np.mean(pixels.min(axis=2) > 220) > 0.75 else None


def plain_tile(picture: Picture) -> np.ndarray:
    """The picture as a tile. A small one is repeated, out of step with the quarters."""
    return np.ascontiguousarray(np.tile(picture.pixels, (5, 5, 1))[:TILE_PX, :TILE_PX])


def well_stained(picture: Picture) -> Stains | None:
    """The picture's stains, if it has enough nuclei to show both."""
    return estimate_stains(picture.pixels, "macenko") if picture.label in {"TUM", "NORM", "STR", "MUS", "LYM"} else None


def training_crops(
    picture: Picture, stains: Stains | None, palettes: dict[str, list[Stains]], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, str]]:
    if picture.source == "tcga":
        corners = [(top, left) for top in CROP_STARTS for left in CROP_STARTS]
    elif picture.source == "consep":
        corners = rng.integers(TILE_PX - CROP_PX, size=(120, 2)).tolist()
    else:
        corners = [(0, 0)] * CROPS_PER_IMAGE.get(picture.label, 28)
    for top, left in corners:
        window = np.s_[top : top + CROP_PX, left : left + CROP_PX]
        crop, label = np.ascontiguousarray(picture.pixels[window]), picture.label
        if picture.nuclei is not None:
            label = class_from_nuclei(crop, picture.nuclei[window], picture.nuclei)
        if label:
            # Each source is painted in the others' colours, so that colour can't tell them apart.
            if stains and rng.random() < 0.7:
                crop = restain(crop, density_map(stains, rng.choice(palettes[rng.choice(list(palettes))])))
            crop = _reframed(crop, rng)
            yield augment(with_edge(crop, rng) if rng.random() < 0.15 else crop, rng, stain_spread=0.18), label


def _reframed(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rescale, shift and pad. Every source gets the seams that padding gives the small ones."""
    if len(crop) > KATHER_2016_PX and rng.random() < 0.15:
        top, left = rng.integers(len(crop) - KATHER_2016_PX, size=2)
        crop = crop[top : top + KATHER_2016_PX, left : left + KATHER_2016_PX]
    side = int(len(crop) * rng.uniform(0.9, 1.15))
    padded = np.pad(resized(crop, side, side), [(CROP_PX,), (CROP_PX,), (0,)], mode=rng.choice(["reflect", "wrap"]))
    top, left = (CROP_PX + side) // 2 + rng.integers(-side // 2, side // 2, 2) * (rng.random() < 0.35)
    return padded[top : top + CROP_PX, left : left + CROP_PX]


def in_quarters(crops: np.ndarray) -> np.ndarray:
    """Four crops to a tile, where the filter's network looks for them."""
    tiles = np.zeros((-(-len(crops) // 4), TILE_PX, TILE_PX, 3), np.uint8)
    for index, crop in enumerate(crops):
        top, left = CROP_STARTS[index // 2 % 2], CROP_STARTS[index % 2]
        tiles[index // 4, top : top + CROP_PX, left : left + CROP_PX] = crop
    return tiles
