"""Regions of interest, as QuPath exports them."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from histomsi.errors import RegionError

Polygon = list[list[list[float]]]  # an outline and its holes, in level-0 pixels from the scanned area's corner

EXPORT_AGAIN = "In QuPath, select the annotations and use File > Export objects as GeoJSON"
IGNORED_CLASS = "Ignore*"


def roi_file(given: Path, name: str, slide: Path) -> Path:
    """The file itself, or in a folder the one named after the slide, with or without the slide's suffix."""
    if not given.is_dir():
        return given
    # Where slides share a file's name, it can't say which of them an ROI is for.
    names = [name, *(own for own in (slide.stem, slide.name) if own.startswith(name))]
    files = [given / f"{stem}{suffix}" for suffix in (".geojson", ".json") for stem in names]
    return next(filter(Path.is_file, files), files[0])


def read_roi(path: Path) -> list[Polygon]:
    """The annotated areas, less those classed Ignore*."""
    try:
        drawn = json.loads(path.read_bytes())
        polygons, ignored = polygons_in(drawn), polygons_in(drawn, ignored=True)
        if not all(np.abs(ring).max() < 2**31 for rings in polygons + ignored for ring in rings):
            raise ValueError("coordinates that no slide has")
        polygons = _without(polygons, ignored) if ignored else polygons
    except FileNotFoundError as error:
        raise RegionError(f"no ROI file {path.name}", EXPORT_AGAIN) from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RegionError(f"unreadable ROI file {path.name}", EXPORT_AGAIN) from error
    if not polygons:
        raise RegionError(f"no annotated area in {path.name}", EXPORT_AGAIN)
    return polygons


def roi_mask(polygons: Any, shape: tuple[int, ...], mask_px_per_px: np.ndarray) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    for rings in polygons:  # one at a time, or overlaps would count as holes
        cv2.fillPoly(mask, [np.rint(np.array(ring) * mask_px_per_px - 0.5).astype(np.int32) for ring in rings], (1,))
    return mask.view(bool)


def polygons_in(node: Any, *, ignored: bool = False) -> list[Polygon]:
    if isinstance(node, list):
        return [polygon for item in node for polygon in polygons_in(item, ignored=ignored)]
    match node["type"]:
        case "FeatureCollection":
            return polygons_in(node["features"], ignored=ignored)
        case "Feature":
            properties = node.get("properties") or {}
            is_annotation = properties.get("objectType", properties.get("object_type")) in {None, "annotation"}
            classification = properties.get("classification")
            is_ignored = isinstance(classification, dict) and classification.get("name") == IGNORED_CLASS
            return polygons_in(node["geometry"] or []) if is_annotation and is_ignored == ignored else []
        case "GeometryCollection" if not ignored:
            return polygons_in(node["geometries"])
        case "Polygon" if not ignored and any(node["coordinates"]):
            return [[[[float(x), float(y)] for x, y, *_ in ring] for ring in node["coordinates"] if ring]]
        case "MultiPolygon" if not ignored:
            return polygons_in([{"type": "Polygon", "coordinates": rings} for rings in node["coordinates"]])
    return []


def _without(polygons: list[Polygon], ignored: list[Polygon]) -> list[Polygon]:
    import shapely

    kept, dropped = (
        shapely.union_all([shapely.make_valid(shapely.Polygon(outline, holes)) for outline, *holes in group])
        for group in (polygons, ignored)
    )
    return polygons_in(json.loads(shapely.to_geojson(kept.difference(dropped))))
