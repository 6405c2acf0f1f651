"""From a network's maps to a number for each nucleus."""

import cv2
import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

NUCLEUS, HORIZONTAL, VERTICAL, DEPTH = range(4)

MIN_NUCLEUS = 0.5
MIN_DEPTH = 0.45
SEAM_WEIGHT = 0.5
MIN_MARKER_PX = 4
SURE_NUCLEUS = 0.75
PUBLISHED_MIN_PX = 10


def light_watershed(maps: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Labels of this width and height. No threshold depends on the rest of the window."""
    # The distances rise across a nucleus, and fall where the next one starts.
    falls = [np.minimum(np.gradient(maps[..., part], axis=axis), 0) for part, axis in ((HORIZONTAL, 1), (VERTICAL, 0))]
    height = maps[..., DEPTH] - SEAM_WEIGHT * np.hypot(*falls)
    markers = _numbered((height > MIN_DEPTH) & (maps[..., NUCLEUS] > MIN_NUCLEUS), MIN_MARKER_PX)
    # A clear nucleus that is too small or thin for a marker is its own.
    sure = _numbered(maps[..., NUCLEUS] > SURE_NUCLEUS, 1)
    markers = np.where(np.isin(sure, [0, *np.unique(sure[markers > 0])]), markers, sure + markers.max())
    mask = cv2.resize(maps[..., NUCLEUS], size) > MIN_NUCLEUS
    return watershed(-cv2.resize(height, size), _resized_labels(markers, size) * mask, mask=mask)


def published_watershed(maps: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """As in HoVer-Net's paper, for the weights that were tuned with it."""
    mask = _numbered(maps[..., NUCLEUS] >= 0.5, PUBLISHED_MIN_PX) > 0
    slopes = [
        _stretched(cv2.Sobel(_stretched(maps[..., part]), cv2.CV_64F, dx, 1 - dx, ksize=21))
        for part, dx in ((HORIZONTAL, 1), (VERTICAL, 0))
    ]
    edges = 1 - np.minimum(*slopes)
    cores = ndimage.binary_fill_holes(mask & (edges < 0.4)).view(np.uint8)
    cores = cv2.morphologyEx(cores, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5)))
    basins = -cv2.GaussianBlur((1.0 - edges.astype(float)) * mask, (3, 3), 0)
    return _resized_labels(watershed(basins, _numbered(cores > 0, PUBLISHED_MIN_PX), mask=mask), size)


def _numbered(mask: np.ndarray, least_px: int) -> np.ndarray:
    _, labels, sizes, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return labels * (sizes[:, cv2.CC_STAT_AREA] >= least_px)[np.asarray(labels, np.int32)]


def _stretched(values: np.ndarray) -> np.ndarray:
    return cv2.normalize(values, np.empty(0), 0, 1, cv2.NORM_MINMAX, cv2.CV_32F)


def _resized_labels(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
