"""The report of `predict`, with each slide's previews and GeoJSON."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histomsi.analysis.evaluation import Evaluation
from histomsi.analysis.target_evaluation import is_msi
from histomsi.arrays import digest
from histomsi.errors import RegionError
from histomsi.files import write_bytes
from histomsi.methods.model import Model
from histomsi.progress import progress
from histomsi.reports import pictures
from histomsi.reports.geojson import geojson_path, write_tile_geojson
from histomsi.reports.page import evaluation_context, write_page
from histomsi.slides.bags import Bag, RegionTiles
from histomsi.slides.pyramid import DamagedPixels
from histomsi.slides.slide import resized
from histomsi.slides.tissue import TISSUE_NAMES

TOP_TILES, BOTTOM_TILES = 6, 2
# Beyond this many bytes of pictures a page opens slowly. The rest are in the previews folder.
PICTURE_BUDGET = 30_000_000
SMALL_TILES_FROM = 40  # patients


@dataclass(frozen=True)
class ShownTile:
    jpeg: bytes
    score: float
    place: str


@dataclass
class ShownRegion:
    tiles: RegionTiles
    maps: dict[str, bytes] = field(default_factory=dict)  # by caption
    composition: dict[str, int] = field(default_factory=dict)


@dataclass
class ShownPatient:
    anchor: str
    row: Mapping[str, Any]
    variables: Mapping[str, str]
    always_tested: bool
    regions: list[ShownRegion] = field(default_factory=list)
    galleries: dict[str, tuple[list[ShownTile], list[ShownTile]]] = field(default_factory=dict)

    @property
    def picture_bytes(self) -> int:
        maps = sum(len(picture) for region in self.regions for picture in region.maps.values())
        return maps + sum(len(tile.jpeg) for ends in self.galleries.values() for end in ends for tile in end)


def write_prediction_report(
    out: Path,
    model: Model,
    bags: Sequence[Bag],
    predictions: pd.DataFrame,
    variables: pd.DataFrame,
    always_tested: Collection[str],
    evaluation: Evaluation | None,
    messages: Mapping[str, Any],
) -> None:
    first = next(iter(model.predictors))
    order = predictions.sort_values(f"{first}_score", ascending=False, kind="stable").index
    rows = predictions.astype(object).where(predictions.notna(), None).to_dict("records")
    exempt, patients, budget = set(always_tested), [], PICTURE_BUDGET
    tile_px = 224 if len(bags) < SMALL_TILES_FROM else 128
    with progress("Drawing the report", len(bags)) as advance:
        for index in order:
            bag = bags[index]
            given = {str(name): text for name, text in variables.iloc[index].items() if text}
            patient = ShownPatient(f"patient-{index}", rows[index], given, bag.patient in exempt)
            scores = [_tile_scores(model, tiles) for tiles in bag.regions]
            regions = [_export_region(out, model, tiles, own) for tiles, own in zip(bag.regions, scores, strict=True)]
            if budget > 0:
                patient.regions = regions
                patient.galleries = {target: _gallery(bag, scores, target, tile_px) for target in model.predictors}
                budget -= patient.picture_bytes
            patients.append(patient)
            advance(1)
    write_page(
        out / "report.html",
        "predict.html",
        model=model,
        patients=patients,
        msi_targets=list(filter(is_msi, model.predictors)),
        section=evaluation_context(evaluation, out),
        pictures=pictures,
        tissue_names=TISSUE_NAMES,
        **messages,
    )


def _tile_scores(model: Model, tiles: RegionTiles) -> dict[str, np.ndarray]:
    if tiles.error:
        return {}
    features = tiles.features().astype(np.float32)
    return {target: predictor.tile_probabilities(features) for target, predictor in model.predictors.items()}


def _export_region(out: Path, model: Model, tiles: RegionTiles, scores: Mapping[str, np.ndarray]) -> ShownRegion:
    shown, name = ShownRegion(tiles), tiles.region.name
    drawn = {stem: (caption, picture) for stem, caption, picture in _maps(model, tiles, scores)}
    # What an earlier run drew must not pass for this one's.
    for stem in {"mask", "tissue", *map(_heatmap_stem, model.predictors)} - set(drawn) if tiles.region.path else ():
        (out / "previews" / f"{name}_{stem}.jpg").unlink(missing_ok=True)
    for stem, (caption, picture) in drawn.items():
        write_bytes(out / "previews" / f"{name}_{stem}.jpg", picture)
        shown.maps[caption] = picture
    if scores and tiles.layout.geometry:
        write_tile_geojson(geojson_path(out, name), tiles, scores)
    elif tiles.region.path:
        geojson_path(out, name).unlink(missing_ok=True)
    if tiles.tissue is not None:
        counts = np.bincount(tiles.tissue.argmax(axis=1), minlength=len(TISSUE_NAMES)).tolist()
        shown.composition = {code: count for code, count in zip(TISSUE_NAMES, counts, strict=True) if count}
    return shown


def _maps(model: Model, tiles: RegionTiles, scores: Mapping[str, np.ndarray]) -> Iterator[tuple[str, str, bytes]]:
    if not tiles.layout.geometry:
        return
    yield "mask", "Tissue mask", pictures.mask_picture(tiles.layout)
    if tiles.tissue is not None:
        yield "tissue", "Tissue classes", pictures.tissue_picture(tiles.layout, tiles.tissue)
    for target, values in scores.items():
        picture = pictures.heatmap_picture(tiles.layout, tiles.kept, values, model.predictors[target].image.threshold)
        yield _heatmap_stem(target), f"Tile scores for {target}", picture


def _heatmap_stem(target: str) -> str:
    plain = re.sub(r"[^a-z0-9_]", "-", target)[:40]
    return f"{plain}_heatmap" if plain == target else f"{plain}-{digest(target)[:4]}_heatmap"


def _gallery(
    bag: Bag, scores: Sequence[Mapping[str, np.ndarray]], target: str, pixels: int
) -> tuple[list[ShownTile], list[ShownTile]]:
    """The highest and the lowest tiles."""
    candidates = [
        (float(own[target][row]), tiles, int(tiles.kept[row]))
        for tiles, own in zip(bag.regions, scores, strict=True)
        if own and tiles.has_pixels
        for row in np.argsort(own[target])
    ]
    candidates.sort(key=lambda candidate: -candidate[0])
    ends: tuple[list[ShownTile], list[ShownTile]] = [], []
    for shown, chosen in zip(ends, (candidates[:TOP_TILES], candidates[TOP_TILES:][-BOTTOM_TILES:]), strict=True):
        for score, tiles, index in chosen:
            x, y = tiles.layout.corners[index] / 1000
            place = f"{tiles.region.name} at {x:.2f}, {y:.2f} mm" if tiles.layout.geometry else tiles.region.name
            with suppress(DamagedPixels, RegionError):  # the file has changed since it was scored
                shown.append(ShownTile(pictures.jpeg(resized(tiles.pixels(index), pixels, pixels)), score, place))
    for tiles in bag.regions:
        tiles.close()
    return ends
