"""The nuclei in one window of a slide."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import ndimage

from histomsi.arrays import digest
from histomsi.errors import InputError, RegionError
from histomsi.methods.nuclei.nucleus import Nucleus, solid
from histomsi.methods.nuclei.watershed import HORIZONTAL, NUCLEUS, VERTICAL, light_watershed, published_watershed
from histomsi.networks.nucleus_models import MPP, OUTSIDE, WINDOW_PX, NucleusModel, Published
from histomsi.runtime.runner import Compute, Runner, open_runner
from histomsi.slides.areas import Box, read_box, scanned
from histomsi.slides.pyramid import DamagedPixels
from histomsi.slides.slide import Slide, resized

COARSEST_MPP = 0.6
MIN_AREA_UM2 = 1.8
# Whether each is mirrored left to right, mirrored top to bottom, and then transposed.
VIEWS = ((0, 0, 0), (1, 1, 1), (1, 0, 0), (0, 1, 1), (1, 1, 0), (0, 0, 1), (0, 1, 0), (1, 0, 1))
DEFAULT_VIEWS = 4
ORDER_VOTES, ORDER_MAJORITY = 100, 0.8


@dataclass(frozen=True)
class Window:
    box: Box
    pixels: np.ndarray  # at the model's scale
    nuclei: list[Nucleus]


@dataclass(frozen=True)
class Segmenter:
    model: NucleusModel
    run: Runner
    views: int
    type_order: tuple[int, ...]

    @classmethod
    def open(cls, model: NucleusModel, compute: Compute, views: int | None = None) -> "Segmenter":
        if views is not None and not 1 <= views <= len(VIEWS):
            raise InputError(f"--views must be from 1 to {len(VIEWS)}, not {views}.")
        side = model.published.output_px if model.published else WINDOW_PX // 2

        def moved_outlines(rows: np.ndarray, reference: np.ndarray) -> float:
            ours, theirs = (maps.reshape(len(maps), side * side, -1)[..., NUCLEUS] for maps in (rows, reference))
            return float(np.abs(ours - theirs).sum() / max((ours + theirs).sum(), 1))

        runner = open_runner(model.network, compute, moved_outlines)
        return cls(model, runner, views or (1 if model.published else DEFAULT_VIEWS), model.type_orders[0])

    @property
    def key(self) -> str:
        return digest(self.run.key, self.views, self.type_order)

    def window(self, slide: Slide, block: Box) -> Window:
        """A block with the margin that gives its outermost nuclei their whole outline and their surroundings."""
        size = np.rint(WINDOW_PX * MPP / slide.mpp).astype(int)
        box = Box.at(block.corner - (size - block.size) // 2, size)
        published = self.model.published
        pixels = resized(read_box(slide, box, (255,) * 3 if published else OUTSIDE), WINDOW_PX, WINDOW_PX)
        part = box & scanned(slide)
        if published:
            shown = Box.at((part.corner - box.corner) * WINDOW_PX / size, part.size * WINDOW_PX / size)
            maps = self._stitched(pixels, shown, published)
        else:
            maps = self._maps(pixels[None])[0]
        labels = (published_watershed if published else light_watershed)(maps, tuple(size.tolist()))
        type_maps = cv2.resize(maps[..., -len(self.type_order) :], size.tolist())
        inside = part.within(box)
        return Window(box, pixels, self._nuclei(labels[inside], type_maps[inside], part, slide.mpp))

    def _maps(self, tiles: np.ndarray) -> np.ndarray:
        """The mean over mirrored views, each turned back."""
        side = self.model.published.output_px if self.model.published else WINDOW_PX // 2
        total = np.float32(0)
        for across, down, transposed in VIEWS[: self.views]:
            mirror = np.s_[:, :: 1 - 2 * down, :: 1 - 2 * across]
            view = tiles[mirror].swapaxes(1, 2) if transposed else tiles[mirror]
            maps = self.run(np.ascontiguousarray(view)).reshape(len(tiles), side, side, -1)
            if transposed:
                maps = maps.swapaxes(1, 2)
                maps[..., [HORIZONTAL, VERTICAL]] = maps[..., [VERTICAL, HORIZONTAL]]
            maps[..., HORIZONTAL] *= 1 - 2 * across
            maps[..., VERTICAL] *= 1 - 2 * down
            total = total + maps[mirror]
        return np.asarray(total / self.views)

    def _stitched(self, pixels: np.ndarray, shown: Box, published: Published) -> np.ndarray:
        """The full HoVer-Net gives maps for the middle of a patch only. It learned on mirrored borders."""
        step, margin = published.output_px, (published.input_px - published.output_px) // 2
        window, (width, height) = Box(0, 0, WINDOW_PX, WINDOW_PX), shown.size
        rows, columns = math.ceil(height / step), math.ceil(width / step)
        rims = [(margin, margin + rows * step - height), (margin, margin + columns * step - width), (0, 0)]
        padded = np.pad(pixels[shown.within(window)], rims, "reflect")
        side = published.input_px
        patches = [padded[y * step :, x * step :][:side, :side] for y in range(rows) for x in range(columns)]
        joined = self._maps(np.stack(patches)).reshape(rows, columns, step, step, -1).swapaxes(1, 2)
        maps = np.zeros((WINDOW_PX, WINDOW_PX, joined.shape[-1]), np.float32)
        maps[shown.within(window)] = joined.reshape(rows * step, columns * step, -1)[:height, :width]
        return maps

    def _nuclei(self, labels: np.ndarray, type_maps: np.ndarray, shown: Box, mpp: np.ndarray) -> list[Nucleus]:
        nuclei, least_px = [], MIN_AREA_UM2 / mpp.prod()
        for number, place in enumerate(ndimage.find_objects(labels), 1):
            if place and (mask := solid(labels[place] == number)).sum() >= least_px:
                rows, columns = place
                left, top = shown.left + columns.start, shown.top + rows.start
                votes = type_maps[place][mask].mean(axis=0)
                box = Box(left, top, left + mask.shape[1], top + mask.shape[0])
                nuclei.append(Nucleus(box, mask, self.type_order[votes.argmax()], float(votes.max())))
        return nuclei

    def with_order_settled(self, guide: "Segmenter", blocks: Iterable[tuple[Slide, Box]]) -> "Segmenter":
        """Of the orders that the model's types might have, take the one that agrees with a model whose are known."""
        orders = np.array(self.model.type_orders)
        numbering, votes = replace(self, type_order=tuple(range(orders.shape[1]))), np.zeros(len(orders))
        for slide, block in blocks:
            try:
                known = guide.window(slide, block)
            except DamagedPixels:
                continue
            types = np.full(known.box.size[::-1], -1)
            for nucleus in known.nuclei:
                part, mask = nucleus.pixels_in(types, known.box)
                part[mask] = nucleus.type
            for nucleus in numbering.window(slide, block).nuclei if known.nuclei else []:
                x, y = (nucleus.centre - known.box.corner).astype(int)
                agrees = orders[:, nucleus.type] == types[y, x]
                votes += agrees & ~agrees.all()
            if votes.sum() >= ORDER_VOTES and votes.max() >= ORDER_MAJORITY * votes.sum():
                return replace(self, type_order=self.model.type_orders[votes.argmax()])
        raise InputError(
            "These weights are published with two orders of types, and the images don't show which is right. Add an "
            "image with some hundred epithelial or stromal nuclei, or use hovernet_fast-pannuke."
        )


def require_nuclear_detail(mpp: float) -> None:
    if mpp > COARSEST_MPP:
        raise RegionError(
            f"scale too coarse: {mpp:.3g} µm/px, and nuclei need {COARSEST_MPP:g} or finer",
            "Give a scan at 20x (0.5 µm/px) or 40x (0.25 µm/px), or correct the scale with --mpp",
        )
