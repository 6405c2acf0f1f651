"""Nuclei drawn as discs, with a stand-in network that finds them exactly."""

import json

import cv2
import numpy as np
from skimage.measure import label, points_in_poly

from histomsi.methods.nuclei.crops import target_maps
from histomsi.methods.nuclei.segmenter import Segmenter
from histomsi.networks.nucleus_models import NUCLEUS_TYPES, NucleusModel
from histomsi.runtime.network import Network

STROMA = (235, 170, 215)


def colour(kind):
    """Dark in green, with the type in red."""
    return 70 + 15 * int(kind), 30, 190


def draw_discs(width, height, seed=0, kinds=range(5), spacing=31):
    """The image, and each disc's x, y and type. Discs lie apart, all over the image, up to its edges."""
    rng, image = np.random.default_rng(seed), np.full((height, width, 3), STROMA, np.uint8)
    grid = np.mgrid[4 : width - 3 : spacing, 4 : height - 3 : spacing].reshape(2, -1).T
    discs = np.column_stack([grid + rng.integers(-3, 4, grid.shape), rng.choice(kinds, len(grid))])
    for x, y, kind in discs.tolist():
        cv2.circle(image, (x, y), 9, colour(kind), cv2.FILLED)
    return image, discs


class DiscNetwork:
    key = "discs"

    def __init__(self, order=range(5)):
        self.order, self.tiles = list(order), 0

    def __call__(self, tiles):
        self.tiles += len(tiles)
        return np.stack([self._maps(tile).ravel() for tile in tiles])

    def _maps(self, tile):
        discs = label(tile[..., 1] < 100).astype(np.uint16)
        shapes, _, _ = target_maps(discs, np.zeros(discs.max(), int))
        kinds = np.rint((cv2.erode(tile[..., 0], np.ones((3, 3)))[::2, ::2] - 70.0) / 15)
        return np.dstack([*shapes, kinds[..., None] == self.order]).astype(np.float32)


def disc_segmenter(views=1, order=range(5), type_orders=(tuple(range(5)),)):
    model = NucleusModel(Network("discs", "discs", None, None), "A stand-in.", type_orders)
    return Segmenter(model, DiscNetwork(order), views, type_orders[0])


def read_nuclei(path):
    """Each nucleus's ring and type."""
    features = json.loads(path.read_text())["features"]
    return [
        (np.array(one["geometry"]["coordinates"][0]), NUCLEUS_TYPES.index(one["properties"]["classification"]["name"]))
        for one in features
    ]


def pixels_within(ring):
    """x and y of the pixels whose centres a ring encloses."""
    (left, top), (right, bottom) = ring.min(axis=0), ring.max(axis=0)
    pixels = np.mgrid[left:right, top:bottom].reshape(2, -1).T
    return pixels[points_in_poly(pixels + 0.5, ring)]
