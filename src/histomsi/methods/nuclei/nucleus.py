"""One nucleus, as whole pixels of the slide."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from histomsi.slides.areas import Box


@dataclass(frozen=True)
class Nucleus:
    box: Box
    mask: np.ndarray  # in one piece and without holes, so that its outline is a valid polygon
    type: int
    probability: float  # of its type

    @cached_property
    def centre(self) -> np.ndarray:
        moments = cv2.moments(self.mask.view(np.uint8), binaryImage=True)
        return self.box.corner + np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5

    @cached_property
    def outline(self) -> np.ndarray:
        """The corners of its path along the pixels' edges, with the first again at the end."""
        # At twice the size, the pixels on either side of an edge round to that edge.
        doubled = cv2.resize(self.mask.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        (contour,), _ = cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        path = (np.concatenate([contour[:1, 0], contour[::-1, 0]]) + 1) // 2
        return self.box.corner + path[np.append(True, (path[1:] != path[:-1]).any(axis=1))]

    def pixels_in(self, array: np.ndarray, shown: Box) -> tuple[np.ndarray, np.ndarray]:
        """The part of an array that shows `shown` under the nucleus's box, and the mask for that part."""
        part = self.box & shown
        return array[part.within(shown)], self.mask[part.within(self.box)]


def solid(mask: np.ndarray) -> np.ndarray:
    """The largest piece of a mask, with its holes filled. Pixels that touch only at a corner aren't joined."""
    _, pieces, sizes, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    largest = (pieces == 1 + sizes[1:, cv2.CC_STAT_AREA].argmax()).view(np.uint8)
    flooded = cv2.copyMakeBorder(largest, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    cv2.floodFill(flooded, np.empty(0, np.uint8), (0, 0), (2,))
    return flooded[1:-1, 1:-1] != 2


def centres(nuclei: list[Nucleus]) -> np.ndarray:
    return np.array([nucleus.centre for nucleus in nuclei]).reshape(-1, 2)
