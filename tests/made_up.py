"""Synthetic slides and cohorts, and ways to run things on them."""

import os
import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import pandas as pd
import tifffile
from sklearn.metrics import roc_auc_score

from histomsi.slides.bags import RegionTiles
from histomsi.slides.extraction import Extractor
from histomsi.slides.preprocessing import Preprocessing
from histomsi.slides.regions import find_regions
from histomsi.slides.sources import Reading
from histomsi.slides.store import Store
from histomsi.slides.synthetic import MPP, draw_tissue

GLASS = 243


@cache
def _tissue(width, height, seed):
    return draw_tissue(width, height, 800, np.random.default_rng(seed))


def section(columns=4, rows=3, seed=0, margin=224):
    """Tissue that fills whole tiles, with glass round it."""
    return np.pad(_tissue(columns * 224, rows * 224, seed), [(margin,), (margin,), (0,)], constant_values=GLASS)


def save_tiff(path, image, mpp=MPP, levels=(1,), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as writer:
        for downsample in levels:
            scale = {"resolution": (1e4 / mpp / downsample,) * 2, "resolutionunit": "centimeter"} if mpp else {}
            pixels = cv2.resize(image, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
            writer.write(
                pixels,
                subfiletype=int(downsample > 1),
                **{"tile": (128, 128), "photometric": "rgb", "metadata": None} | scale | options,
            )
    return path


def save_svs(path, image, mpp=MPP):
    description = f"Aperio Image Library\r\n{image.shape[1]}x{image.shape[0]} JPEG/RGB Q=95|MPP = {mpp}"
    return save_tiff(path, image, None, compression="jpeg", description=description)


def spoil_tiles(path, indices, spared=0):
    with tifffile.TiffFile(path) as file:
        places = [(file.pages[0].dataoffsets[index], file.pages[0].databytecounts[index]) for index in indices]
    with path.open("r+b") as file:
        for offset, size in places:
            file.seek(offset + int(size * spared))
            file.write(bytes(size - int(size * spared)))


class MeanColour:
    """Stands in for an encoder, and counts its work."""

    key = "mean-colour"

    def __init__(self):
        self.tiles = 0

    def __call__(self, tiles):
        self.tiles += len(tiles)
        return tiles.mean(axis=(1, 2), dtype=np.float32)


def extract(path, store, encoder=None, mpp=None, roi=None, tissue_filter=None, scoring=False, **settings):
    (region,), _ = find_regions([path], Reading(mpp, roi))
    preprocessing = Preprocessing(**{"keep": "all", "stain": "none"} | settings)
    encoder = encoder or MeanColour()
    extractor = Extractor(preprocessing, Store(store), lambda: tissue_filter, lambda: encoder, map, scoring)
    tiles = RegionTiles(region)
    extractor.select(tiles)
    extractor.embed(tiles)
    return tiles


def feature_cohort(patients=120, signal=1.0, seed=0, tiles=lambda label, rng: 8, sites=4, site_effect=0.0, width=16):
    """Bags of features in which one direction carries the label, and their clinical table."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(patients) % 3 == 0).astype(int)
    site = rng.integers(sites, size=patients)
    site_shifts = site_effect * rng.normal(size=(sites, width))
    bags = {}
    for index, label in enumerate(labels):
        centre = 0.5 * rng.normal(size=width) + site_shifts[site[index]] + signal * label * np.eye(width)[0]
        bags[f"{seed}-{index:03d}"] = (centre + rng.normal(size=(tiles(label, rng), width))).astype(np.float32)
    table = pd.DataFrame(
        {
            "patient": list(bags),
            "msi": np.where(labels, "MSI-H", "MSS"),
            "site": [f"hospital {number}" for number in site],
            "age": np.round(rng.normal(66, 9, patients)),
            "sex": rng.choice(["F", "M"], patients),
        }
    )
    return bags, table


def command(*arguments, **environment):
    line = [sys.executable, "-m", "histomsi", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment, check=False)


def planted_cohort(patients, plant, seed=0, tiles=lambda label, rng: 12, width=12):
    """Bags of noise, a third of them positive. `plant(bag, label, rng)` changes one, and may return its table row."""
    rng, bags, rows = np.random.default_rng(seed), {}, []
    for index in range(patients):
        name, label = f"{seed}-{index:03d}", int(index % 3 == 0)
        bags[name] = rng.normal(size=(tiles(label, rng), width)).astype(np.float32)
        rows.append({"patient": name, "msi": "MSI-H" if label else "MSS"} | (plant(bags[name], label, rng) or {}))
    return bags, pd.DataFrame(rows)


def auroc_of(result, target="msi", column="score"):
    rows = result.predictions.dropna(subset=[f"{target}_label", f"{target}_{column}"])
    return roc_auc_score(rows[f"{target}_label"].astype(int), rows[f"{target}_{column}"])


def tile_cohort(folder, patients=12, tiles=2):
    """Folders of synthetic tiles, with many more lymphocytes in the positive half."""
    rng = np.random.default_rng(0)
    for patient in range(patients):
        (folder / f"p{patient}").mkdir(parents=True)
        for number in range(tiles):
            tile = draw_tissue(224, 224, 3000 if patient % 2 else 100, rng)
            cv2.imwrite(str(folder / f"p{patient}" / f"{number}.png"), tile[..., ::-1])
    return folder, pd.DataFrame(
        {"patient": [f"p{n}" for n in range(patients)], "msi": ["MSS", "MSI-H"] * (patients // 2)}
    )
