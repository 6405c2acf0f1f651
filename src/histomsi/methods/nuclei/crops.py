"""Random, augmented crops of annotated fields, with the maps that the network should give for them."""

from collections.abc import Sequence

import cv2
import numpy as np

from histomsi.methods.nuclei.annotations import Field
from histomsi.networks.nucleus_models import NUCLEUS_TYPES, OUTSIDE

CROP_PX = 256
# Optical densities of haematoxylin, eosin and what neither explains (Ruifrok and Johnston 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


class Crops:
    """Half lie anywhere. The others lie near a nucleus, and more often near one of a rare type."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        types = np.concatenate([field.nuclei.types for field in fields])
        self.type_counts = np.bincount(types, minlength=len(NUCLEUS_TYPES))
        self._chances = np.cumsum(self.type_counts[types] ** -0.5)
        self._owners = np.repeat(np.arange(len(fields)), [len(field.nuclei.types) for field in fields])
        self._centres = np.concatenate([field.nuclei.centres for field in fields])

    def batch(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Pixels, shape maps, types (-1 outside nuclei) and the types' weights."""
        return tuple(np.stack(part) for part in zip(*(self._crop(rng) for _ in range(size)), strict=True))

    def _crop(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        if rng.random() < 0.5:
            field = self._fields[int(rng.integers(len(self._fields)))]
            centre = rng.uniform(0.04, 0.96, 2) * field.nuclei.labels.shape[::-1]
        else:
            nucleus = np.searchsorted(self._chances, rng.random() * self._chances[-1])
            field = self._fields[self._owners[nucleus]]
            centre = self._centres[nucleus] + rng.uniform(-0.35, 0.35, 2) * CROP_PX
        warp, size = _random_warp(centre, rng), (CROP_PX, CROP_PX)
        inverse = cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(field.pixels, warp, size, None, inverse | cv2.INTER_LINEAR, cv2.BORDER_REFLECT)
        # Shifted by one, so that 0 marks what lies outside the field.
        labels = cv2.warpAffine(field.nuclei.labels + 1, warp, size, None, inverse | cv2.INTER_NEAREST)
        pixels = _degrade(_restain(pixels, rng), rng)
        pixels[labels == 0] = OUTSIDE
        return pixels, *target_maps(np.maximum(labels, 1) - 1, field.nuclei.types)


def target_maps(instances: np.ndarray, types: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At half resolution: (nucleus, horizontal, vertical, depth), each pixel's type, and a weight for the type."""
    rows, columns = np.nonzero(instances)
    owner = instances[rows, columns].astype(np.intp)
    areas = np.maximum(np.bincount(owner, minlength=len(types) + 1), 1)

    def scaled(values: np.ndarray) -> np.ndarray:
        largest = np.full(len(areas), 1e-6)
        np.maximum.at(largest, owner, values)
        return values / largest[owner]

    maps = np.zeros((*instances.shape, 4), np.float32)
    maps[rows, columns, 0] = 1
    for channel, position in ((1, columns), (2, rows)):
        offset = position - (np.bincount(owner, position, len(areas)) / areas)[owner]
        maps[rows, columns, channel] = scaled(np.maximum(offset, 0)) - scaled(np.maximum(-offset, 0))
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    inner = (cv2.morphologyEx(instances, cv2.MORPH_GRADIENT, cross) == 0) & (instances > 0)
    depth = cv2.distanceTransform(np.pad(inner, 1).astype(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    maps[rows, columns, 3] = scaled(depth[rows, columns].astype(float) + 0.5)
    halved = cv2.resize(maps, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA).transpose(2, 0, 1)
    sampled = instances[::2, ::2]
    return halved, np.append(-1, types)[sampled], (np.maximum(areas, 60) ** -0.5).astype(np.float32)[sampled]


def _random_warp(centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else rng.integers(4) * np.pi / 2
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    stretch = np.exp(rng.uniform(-0.18, 0.18) + rng.uniform(-0.1, 0.1, 2)) * [rng.choice([-1, 1]), 1]
    linear = turn * stretch
    return np.column_stack([linear, centre - linear @ np.full(2, CROP_PX / 2)])


def _restain(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    strength = rng.choice([0.4, 1.0, 1.6], p=[0.35, 0.45, 0.2])
    amounts = np.exp(strength * (rng.normal(0, 0.15) + rng.normal(0, 0.17, 3)))
    stains = STAINS + strength * rng.normal(0, 0.04, (3, 3))
    mixing = np.linalg.inv(STAINS) @ (amounts[:, None] * stains)
    if rng.random() < 0.3:  # CoNSeP is pale and bluish, and many laboratories' nuclei are nearly black
        mixing *= rng.uniform(1, 2.2) * rng.uniform((0.85, 1, 1), (1.25, 1, 1.8)) / amounts.mean() ** 0.5
    glass = strength * (rng.normal(0, 0.03) + rng.normal(0, 0.015, 3))
    light = cv2.exp(-cv2.transform(cv2.LUT(pixels, DENSITY), np.column_stack([mixing.T, glass])))
    grey, saturation = np.full((3, 3), 1 / 3), np.exp(strength * rng.normal(0, 0.15))
    light = cv2.transform(light, grey + saturation * (np.eye(3) - grey))
    contrast = np.exp(strength * rng.normal(0, 0.1))
    return np.clip(256 * (contrast * (light - 0.7) + 0.7) - 0.5, 0, 255).astype(np.uint8)


def _degrade(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As a coarser scan, with other optics and compression, would show it."""
    side = round(CROP_PX / rng.uniform(1.6, 2.3)) if rng.random() < 0.25 else CROP_PX
    pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
    if rng.random() < 0.5:  # blurred or sharpened
        amount = rng.uniform(-1.2, 1)
        pixels = cv2.addWeighted(pixels, 1 - amount, cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.6, 1.4)), amount, 0)
    if rng.random() < 0.15:
        noise = rng.uniform(1, 7) * rng.standard_normal(pixels.shape, np.float32)
        pixels = np.clip(pixels + noise, 0, 255).astype(np.uint8)
    if rng.random() < 0.2:
        jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 95))])[1]
        pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return cv2.resize(pixels, (CROP_PX, CROP_PX), interpolation=cv2.INTER_CUBIC)
