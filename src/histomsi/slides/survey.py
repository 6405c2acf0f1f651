"""The first look at a slide: its tissue, its ink, and the tiles worth reading."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from histomsi.errors import RegionError
from histomsi.slides.layout import Layout, SlideGeometry, even_order, share_per_tile
from histomsi.slides.mask import Masks, find_tissue
from histomsi.slides.quality import GIVE_HE, require_brightfield
from histomsi.slides.roi import Polygon, roi_mask
from histomsi.slides.slide import Slide, resized
from histomsi.slides.tma.discs import looks_like_array

MASK_UM_PER_PX = 8.0
MAX_MASK_PX = 4096
OVERVIEW_PX = 900
MIN_TISSUE_SHARE = 0.5
MAX_INK_SHARE = 0.1
MAX_TILES = 1_000_000
TISSUE, INK = 1, 2  # values in the stored picture of the masks


def survey(slide: Slide, field_um: float, roi: Sequence[Polygon] | None = None) -> Layout:
    um_per_px = max(MASK_UM_PER_PX, slide.size_um.max() / MAX_MASK_PX)
    image, damaged = slide.thumbnail(um_per_px)
    require_brightfield(image)
    masks = find_tissue(image, um_per_px)
    if roi is None and looks_like_array(masks.tissue, um_per_px):
        raise RegionError(
            "looks like a tissue microarray, with many patients' cores",
            "Give its map with --map. If it is all one patient's tissue, mark that with --roi",
        )
    tissue = masks.tissue if roi is None else masks.tissue & roi_mask(roi, image.shape[:2], slide.mpp / um_per_px)
    view = Glance(image, damaged, Masks(tissue, masks.ink), slide.origin_um, um_per_px)
    layout = view.layout(slide, field_um, MIN_TISSUE_SHARE)
    if layout is None:
        raise _why_no_tiles(masks, roi is not None)
    return layout


@dataclass(frozen=True)
class Glance:
    """A slide, or a part of one, at low resolution."""

    image: np.ndarray
    damaged: np.ndarray
    masks: Masks
    origin_um: np.ndarray
    um_per_px: float

    def layout(self, slide: Slide, field_um: float, least_share: float, *, is_core: bool = False) -> Layout | None:
        """The tiles that are at least this full of tissue, if there are any."""
        image, tissue, ink, um_per_px = self.image, self.masks.tissue, self.masks.ink, self.um_per_px
        tissue_share, ink_share = (share_per_tile(mask, field_um / um_per_px) for mask in (tissue, ink))
        covered, inked = tissue_share >= least_share, ink_share > MAX_INK_SHARE
        cells = np.argwhere(covered & ~inked)[:, ::-1]
        if not len(cells):
            return None
        if len(cells) > MAX_TILES:
            raise RegionError(f"too large: over {MAX_TILES:,} tiles", "Use a wider field, or --roi")
        shrink = max(max(image.shape) / OVERVIEW_PX, 1)
        width, height = (max(round(side / shrink), 1) for side in image.shape[1::-1])
        painted = tissue * np.uint8(TISSUE) + ink * np.uint8(INK)
        overview = resized(image, width, height)[..., ::-1]
        pictures = {
            "overview": cv2.imencode(".jpg", overview, [cv2.IMWRITE_JPEG_QUALITY, 88])[1],
            "masks": cv2.imencode(".png", cv2.resize(painted, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))[
                1
            ],
        }
        lost_to_ink = (inked & (tissue_share > 0.1)).sum()
        geometry = SlideGeometry(
            mpp=tuple(slide.mpp),
            origin_um=tuple(self.origin_um),
            overview_um_per_px=um_per_px * shrink,
            tissue_mm2=tissue.sum() * (um_per_px / 1000) ** 2,
            inked_share=lost_to_ink / (lost_to_ink + len(cells)),
            damaged_share=self.damaged.mean(),
            scan_origin_um=tuple(slide.origin_um) if is_core else None,
        )
        return Layout(field_um, self.origin_um + cells[even_order(cells)] * field_um, geometry, pictures)


def _why_no_tiles(masks: Masks, has_roi: bool) -> RegionError:
    if has_roi and masks.tissue.any():
        return RegionError("no tissue inside the ROI", "Check that the ROI was drawn on this slide")
    if masks.ink.sum() > max(masks.tissue.sum(), 0.02 * masks.ink.size):
        return RegionError("not H&E: it shows only ink, grey levels or another stain", GIVE_HE)
    if masks.tissue.mean() > 0.02:
        return RegionError("no tissue large enough to fill half a tile", "Check the scale, or use a smaller field")
    return RegionError("no tissue: the slide is blank", "Check that the scan covers the section")
