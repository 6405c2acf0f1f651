"""Regions of interest, as QuPath exports them."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from histomsi.errors import RegionError

Polygon = list[list[list[float]]]  # an outline and its holes, in level-0 pixels from the scanned area's corner

EXPORT_AGAIN = "In QuPath, select the annotations and use File > Export objects as GeoJSON"


def read_roi(path: Path) -> list[Polygon]:
    try:
        polygons = _polygons(json.loads(path.read_bytes()))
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


def _polygons(node: Any) -> list[Polygon]:
    if isinstance(node, list):
        return [polygon for item in node for polygon in _polygons(item)]
    match node["type"]:
        case "FeatureCollection":
            return _polygons(node["features"])
        case "GeometryCollection":
            return _polygons(node["geometries"])
        case "Feature":
            properties = node.get("properties") or {}
            is_annotation = properties.get("objectType", properties.get("object_type")) in {None, "annotation"}
            return _polygons(node["geometry"] or []) if is_annotation else []
        case "Polygon":
            return [[[[float(x), float(y)] for x, y, *_ in ring] for ring in node["coordinates"] if ring]]
        case "MultiPolygon":
            return _polygons([{"type": "Polygon", "coordinates": rings} for rings in node["coordinates"]])
    return []
