"""The eight ways in which a section can lie on its glass: turned, and perhaps mirrored."""

from dataclasses import dataclass

import numpy as np

from histomsi.cohort.text import words
from histomsi.errors import InputError

CORNERS = ("top-left", "top-right", "bottom-right", "bottom-left")
_SPELLINGS = {
    spelling: f"{level}-{side}"
    for level, levels in {"top": "top upper up t u north n", "bottom": "bottom lower down b l south s"}.items()
    for side, sides in {"left": "left l west w", "right": "right r east e"}.items()
    for first in levels.split()
    for second in sides.split()
    for spelling in (first + second, second + first)
    if spelling != "rl"
}
_MIRRORED = {"flip", "flipped", "mirror", "mirrored"}


@dataclass(frozen=True)
class Orientation:
    origin: str  # the corner of the scan where the map's top left cell lies
    flip: bool

    def __str__(self) -> str:
        return f"--origin {self.origin}" + " --flip" * self.flip

    @property
    def is_sideways(self) -> bool:
        """Whether the map's rows run up or down the scan."""
        return (CORNERS.index(self.origin) % 2 == 1) != self.flip

    def in_words(self) -> str:
        level, side = self.origin.split("-")
        run = f"{'down' if level == 'top' else 'up'} the {side}" if self.is_sideways else f"along the {level}"
        return f"the map's first row starts at the {level} {side} of the scan and runs {run} edge"

    def as_scanned(self, sheet: np.ndarray) -> np.ndarray:
        """A map's cells as they lie in the scan."""
        level, side = self.origin.split("-")
        return (sheet.T if self.is_sideways else sheet)[:: 1 if level == "top" else -1, :: 1 if side == "left" else -1]


ORIENTATIONS = tuple(Orientation(origin, flip) for flip in (False, True) for origin in CORNERS)


def possible_orientations(origin: str | None, flip: bool) -> tuple[Orientation, ...]:
    """Those that the user's options leave open. An origin may end in `flip`."""
    if origin is None:
        return tuple(orientation for orientation in ORIENTATIONS if orientation.flip or not flip)
    parts = words(origin)
    corner = _SPELLINGS.get("".join(part for part in parts if part not in {*_MIRRORED, "corner"}))
    if corner is None:
        raise InputError(
            f"--origin takes {', '.join(CORNERS)}, not {origin!r}. It is the corner of the scan where the map's top "
            "left cell lies."
        )
    return (Orientation(corner, flip or not _MIRRORED.isdisjoint(parts)),)
