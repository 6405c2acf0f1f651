"""Score `cells` on annotated fields, from the GeoJSON that it writes, and check its cohort analysis on them."""

import argparse
import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from skimage.draw import polygon

import histomsi
from histomsi.analysis.composition import ALPHA, compare_classes
from histomsi.methods.nuclei.annotations import Field, read_fields
from histomsi.networks.nucleus_models import INFLAMMATORY, MPP, NUCLEUS_TYPES
from histomsi.stats.segmentation import Instances, compare, summarise
from histomsi.workflows.train_cells import TYPE_GROUPS

TILE_PX, PATIENTS, SHUFFLES = 250, 24, 200


def save(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, pixels[..., ::-1])


def drawn(geojson: Path, shape: tuple[int, ...], zoom: int) -> Instances:
    labels, types = np.zeros(shape, int), []
    for number, feature in enumerate(json.loads(geojson.read_text())["features"], 1):
        x, y = zoom * np.array(feature["geometry"]["coordinates"][0]).T - 0.5
        labels[polygon(y, x, shape)] = number
        types.append(NUCLEUS_TYPES.index(feature["properties"]["classification"]["name"]))
    return Instances(labels, np.array(types, int))


def accuracy(fields: list[Field], scratch: Path, **options: object) -> None:
    columns = {}
    for zoom in (1, 2):  # both are scored against the annotations at their full resolution
        images, out = scratch / f"images{zoom}", scratch / f"cells{zoom}"
        for number, field in enumerate(fields):
            shrunk = cv2.resize(field.pixels, None, fx=1 / zoom, fy=1 / zoom, interpolation=cv2.INTER_AREA)
            save(images / f"{number}.png", shrunk)
        histomsi.cells(images, out, mpp=zoom * MPP, **options)
        agreements = [
            compare(field.nuclei, drawn(out / f"{number}.geojson", field.nuclei.labels.shape, zoom))
            for number, field in enumerate(fields)
        ]
        figures = summarise(agreements, TYPE_GROUPS).items()
        columns[f"{zoom * MPP} µm/px"] = {name: f"{e.value:.3f} ({e.low:.2f} to {e.high:.2f})" for name, e in figures}
    print(pd.DataFrame(columns))


def cohort(fields: list[Field], scratch: Path, **options: object) -> None:
    """Each tile is used once. Those with most annotated lymphocytes make up half of each positive patient's."""
    tiles, lymphocytes = [], []
    for field in fields:
        centres = field.nuclei.centres[field.nuclei.types == INFLAMMATORY] // TILE_PX
        for row, column in np.ndindex(*np.array(field.nuclei.labels.shape) // TILE_PX):
            tiles.append(field.pixels[row * TILE_PX :, column * TILE_PX :][:TILE_PX, :TILE_PX])
            lymphocytes.append((centres == (column, row)).all(axis=1).sum())
    rng = np.random.default_rng(0)
    rich, rest = map(rng.permutation, np.split(np.argsort(lymphocytes, kind="stable")[::-1], [len(tiles) // 4]))
    positive = np.concatenate([rich, rest[: len(rich)]])
    labels = pd.Series({f"p{number}": 1 - number % 2 for number in range(PATIENTS)}, name="rich")
    for first, members in enumerate((positive, rest[len(rich) :])):
        for turn, index in enumerate(members):
            save(scratch / "cohort" / f"p{(2 * turn + first) % PATIENTS}" / f"{index}.png", tiles[index])
    table = labels.rename_axis("patient").reset_index()
    result = histomsi.cells(scratch / "cohort", scratch / "classes", mpp=MPP, clinical=table, target="rich", **options)
    found = result.cohorts["rich"]
    print(f"Types that differ: {found.differing}\nInflammatory: {found.densities['inflammatory']}")
    print(f"SVM weights: { {kind: found.weight(kind) for kind in NUCLEUS_TYPES} }\nTIL abundance: {found.til}")
    shuffles = (pd.Series(rng.permutation(labels), labels.index) for _ in range(SHUFFLES))
    nulls = [compare_classes(result.tiles, shuffled) for shuffled in shuffles]
    types, til = sum(bool(null.differing) for null in nulls), sum(null.til.p < ALPHA for null in nulls)
    print(f"Of {SHUFFLES} shuffles of the labels, a type differed in {types} and TIL abundance in {til}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for train-cells")
    parser.add_argument("fields", nargs="*", help="names of fields that the model hasn't seen; by default all")
    parser.add_argument("--model")
    parser.add_argument("--views", type=int)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the images and reports")
    arguments = parser.parse_args()
    chosen = [field for field in read_fields(arguments.data) if field.name in (arguments.fields or [field.name])]
    with tempfile.TemporaryDirectory() as folder:
        for check in (accuracy, cohort):
            check(chosen, arguments.keep or Path(folder), model=arguments.model, views=arguments.views)
