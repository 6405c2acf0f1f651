"""The nuclei of whole areas, block by block, with each one on a border found once."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from histomsi.methods.nuclei.nucleus import Nucleus, solid
from histomsi.methods.nuclei.segmenter import Segmenter, Window
from histomsi.networks.nucleus_models import MPP, WINDOW_PX
from histomsi.slides.areas import Area, Box
from histomsi.slides.plain_images import ImagePyramid
from histomsi.slides.pyramid import DamagedPixels
from histomsi.slides.slide import Slide
from histomsi.slides.sources import as_unreadable
from histomsi.stats.segmentation import Instances

BLOCK_UM = 128
# Two windows place a centre a little differently, so both look past the border, and the first keeps the nucleus.
SLACK_UM = 2.0
MAX_TAKEN_SHARE = 0.4


@dataclass(frozen=True)
class Found:
    block: Box
    window: Window | None  # None if its pixels are damaged
    nuclei: list[Nucleus]  # those that no earlier block had


def find_nuclei(
    segmenter: Segmenter, slide: Slide, blocks: Sequence[Box], pool: ThreadPoolExecutor, ahead: int
) -> Generator[Found, None, None]:
    """In the blocks' order, whatever the number of threads. Only `ahead` windows are in memory at once."""

    @as_unreadable()
    def look(block: Box) -> Window | None:
        try:
            return segmenter.window(slide, block)
        except DamagedPixels:
            return None

    highest_to_come = np.minimum.accumulate([block.top for block in blocks][::-1])[::-1]
    reach = WINDOW_PX * MPP / slide.mpp[1] / 4
    earlier: list[tuple[Box, list[Nucleus]]] = []
    queued: deque[Future[Window | None]] = deque()
    try:
        for index, block in enumerate(blocks):
            queued.extend(pool.submit(look, later) for later in blocks[index + len(queued) : index + ahead])
            window, nuclei = queued.popleft().result(), []
            if window:
                earlier = [entry for entry in earlier if entry[0].bottom > highest_to_come[index] - reach]
                neighbours = [nucleus for box, kept in earlier if box & window.box for nucleus in kept]
                nuclei = _new_nuclei(window, block, SLACK_UM / slide.mpp.min(), neighbours)
                earlier.append((window.box, nuclei))
            yield Found(block, window, nuclei)
    finally:  # the slide is closed next, so no thread may still be reading it
        wait([future for future in queued if not future.cancel()])


def find_instances(segmenter: Segmenter, pixels: np.ndarray, mpp: float) -> Instances:
    """The nuclei of an image, as a picture of their numbers."""
    slide = Slide(ImagePyramid(Image.fromarray(pixels)), mpp)  # type: ignore[arg-type]
    area, labels = Area(slide), np.zeros(pixels.shape[:2], np.int32)
    with ThreadPoolExecutor(1) as pool:
        blocks = find_nuclei(segmenter, slide, area.blocks(BLOCK_UM), pool, 1)
        nuclei = [nucleus for found in blocks for nucleus in found.nuclei]
    for number, nucleus in enumerate(nuclei, 1):
        labels[nucleus.box.within(area.box)][nucleus.mask] = number
    return Instances(labels, np.array([nucleus.type for nucleus in nuclei], int))


def _new_nuclei(window: Window, block: Box, slack: float, neighbours: Sequence[Nucleus]) -> list[Nucleus]:
    """No two nuclei share a pixel."""
    taken = np.zeros(window.box.size[::-1], bool)
    for neighbour in neighbours:
        if neighbour.box & window.box:
            part, mask = neighbour.pixels_in(taken, window.box)
            part |= mask
    new = []
    for nucleus in window.nuclei:
        if not block.holds(nucleus.centre, slack):
            continue
        part, mask = nucleus.pixels_in(taken, window.box)
        if (share := part[mask].mean()) > MAX_TAKEN_SHARE:
            continue
        if share:
            nucleus = replace(nucleus, mask=solid(mask & ~part))
        if not (share and part[nucleus.mask].any()):  # it would enclose another
            part |= nucleus.mask
            new.append(nucleus)
    return new
