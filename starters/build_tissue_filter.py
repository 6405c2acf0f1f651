"""Rebuild the tissue filter, and print its cross-validated figures.

python starters/build_tissue_filter.py ../shared/data
"""

import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from tissue_data import SOURCES, in_quarters, pictures, plain_tile, training_crops, well_stained

from histomsi.networks.tissue_filter import QUARTERS, STARTER_FILTER, TissueHead
from histomsi.progress import progress
from histomsi.runtime.runner import Compute, open_runner
from histomsi.slides.tissue import TISSUE_CLASSES, TUMOUR
from histomsi.stats.intervals import clopper_pearson

FOLDS = 5
COMPONENTS = 384
PENALTY = 0.001
TCGA_TUMOUR_WEIGHT = 3
# About this share of the published tumour tiles shows normal crypts. Relabelled, they are the only normal
# mucosa from TCGA, so that being from TCGA doesn't mean being tumour.
TCGA_NORMAL_SHARE = 0.05
RELABELLING_ROUNDS = 3
TCGA_KEPT = 0.92
NORMAL = TISSUE_CLASSES.index("NORM")


@dataclass(frozen=True)
class Data:
    pictures: pd.DataFrame  # source, group, label
    tiles: np.ndarray  # the features of each picture as it is
    crops: np.ndarray  # the features of augmented crops
    crop_labels: np.ndarray
    crop_pictures: np.ndarray


def load(folder: Path) -> Data:
    found = list(pictures(folder))
    stains = [well_stained(picture) for picture in found]
    glandular = [(p.source, s) for p, s in zip(found, stains, strict=True) if s and p.label in {"TUM", "NORM"}]
    palettes = {source: [palette for origin, palette in glandular if origin == source] for source in SOURCES}
    rng = np.random.default_rng(0)
    crops, labels, owners = zip(
        *(
            (crop, TISSUE_CLASSES.index(label), index)
            for index, picture in enumerate(found)
            for crop, label in training_crops(picture, stains[index], palettes, rng)
        ),
        strict=True,
    )
    tiles = np.concatenate([np.stack([plain_tile(picture) for picture in found]), in_quarters(np.stack(crops))])
    compute = Compute()
    runner = open_runner(QUARTERS, compute)
    features = []
    with ThreadPoolExecutor(compute.threads) as pool, progress("Encoding crops", 200) as advance:
        for part in pool.map(runner, np.array_split(tiles, 200)):
            features.append(part)
            advance(1)
    plain, augmented = np.split(np.concatenate(features), [len(found)])
    table = pd.DataFrame([(p.source, p.group, p.label) for p in found], columns=["source", "group", "label"])
    return Data(
        table, plain, augmented.reshape(4 * len(augmented), -1)[: len(crops)], np.array(labels), np.array(owners)
    )


def train(data: Data, allowed: np.ndarray) -> TissueHead:
    """A head from the `allowed` pictures alone, with its relabelling and operating point."""
    used = allowed[data.crop_pictures]
    crops, published, owners = data.crops[used], data.crop_labels[used], data.crop_pictures[used]
    sources = data.pictures["source"].to_numpy()[owners]
    from_tcga = allowed & (data.pictures["source"] == "tcga").to_numpy()
    mean, scale = crops.mean(axis=0), crops.std(axis=0)
    variances, directions = np.linalg.eigh(np.corrcoef(crops.T, dtype=np.float32))
    basis = (directions / np.sqrt(variances.clip(min=0) + 1))[:, -COMPONENTS:] / scale[:, None]
    reduced = (crops - mean) @ basis

    def fit(labels: np.ndarray) -> TissueHead:
        weights = pd.Series(labels).groupby([sources, labels]).transform("size").to_numpy() ** -0.6
        weights *= np.where((sources == "tcga") & (labels == TUMOUR), TCGA_TUMOUR_WEIGHT, 1)
        model = LogisticRegression(C=1 / PENALTY, max_iter=200, tol=3e-4).fit(reduced, labels, weights / weights.sum())
        # A class can be missing when a whole source is held out.
        coefficients, bias = np.zeros((len(mean), len(TISSUE_CLASSES)), np.float32), np.full(len(TISSUE_CLASSES), -50.0)
        coefficients[:, model.classes_], bias[model.classes_] = basis @ model.coef_.T, model.intercept_
        return TissueHead(coefficients, (bias - mean @ coefficients).astype(np.float32), np.ones(len(bias)))

    head = fit(published)
    for _ in range(RELABELLING_ROUNDS):
        normal = head.tiles(data.tiles)[:, NORMAL]
        relabelled = from_tcga & (normal > np.quantile(normal[from_tcga], 1 - TCGA_NORMAL_SHARE))
        head = fit(np.where(relabelled[owners], NORMAL, published))
    tcga = head.tiles(data.tiles[from_tcga])
    lead = tcga[:, TUMOUR] / np.delete(tcga, TUMOUR, axis=1).max(axis=1)
    return replace(head, priors=np.where(np.arange(len(head.bias)) == TUMOUR, 1 / np.quantile(lead, 1 - TCGA_KEPT), 1))


def report(data: Data, parts: pd.Series, title: str) -> None:
    table = data.pictures.assign(called=None)
    for part in parts.dropna().unique():
        held_out = (parts == part).to_numpy()
        classes = train(data, ~held_out).tiles(data.tiles[held_out]).argmax(axis=1)
        table.loc[held_out, "called"] = np.array(TISSUE_CLASSES)[classes]
    table = table.dropna()
    print(f"\n{title}")
    for (is_tcga, label), rows in table.groupby([table["source"] == "tcga", "label"]):
        kept = rows["called"] == "TUM"
        _, low, high = vars(clopper_pearson(kept.sum(), len(rows))).values()
        if is_tcga:  # a patient's tiles are alike, so patients are resampled
            sums = kept.groupby(rows["group"]).agg(["sum", "size"]).to_numpy()
            draws = sums[np.random.default_rng(0).integers(len(sums), size=(2000, len(sums)))].sum(axis=1)
            low, high = np.quantile(draws[:, 0] / draws[:, 1], [0.025, 0.975])
        print(
            f"{'TCGA ' * is_tcga + label:9} called tumour {kept.sum()}/{len(rows)} = {kept.mean():.3f} "
            f"({low:.3f} to {high:.3f}); right class {np.sum(rows['called'] == label)}"
        )


def main(folder: Path) -> None:
    data = load(folder)
    train(data, np.ones(len(data.pictures), bool)).save(STARTER_FILTER)
    report(data, data.pictures["group"].map(lambda group: zlib.crc32(group.encode()) % FOLDS), "Five folds")
    report(data, data.pictures["source"].where(data.pictures["source"] != "tcga"), "Each small source held out")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
