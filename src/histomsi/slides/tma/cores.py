"""The cores of a scan, each with its place, and with its patient if there is a map."""

from dataclasses import dataclass

import numpy as np

from histomsi.slides.tma.alignment import OUTSIDE, Alignment
from histomsi.slides.tma.detection import SOLID
from histomsi.slides.tma.grid import CoreGrid
from histomsi.slides.tma.map_cells import Entry
from histomsi.slides.tma.maps import TmaMap, letters
from histomsi.slides.tma.overview import Overview

LEAST_FILL = 0.3  # a smaller scrap may have floated from a neighbour, and is given to nobody


@dataclass(frozen=True)
class Core:
    name: str
    cell: tuple[int, int] | None  # its row and column, from 0; None if it lies off the grid or outside the map
    x: float  # the centre, in level-0 pixels
    y: float
    diameter: float
    fill: float  # the share of a whole core that is there
    entry: Entry | None = None

    @property
    def present(self) -> bool:
        return self.fill > 0

    @property
    def patient(self) -> str:
        return self.entry.patient if self.entry else ""


def unmapped_cores(grid: CoreGrid, overview: Overview) -> list[Core]:
    """Every place of the grid, counted from the scan's top left. A wide gap is taken for lost rows or columns."""
    numbers = [np.append(0, np.rint(np.diff(lines)).clip(1).cumsum()).astype(int) for lines in grid.lattice.lines]
    shape = (numbers[0][-1] + 1, numbers[1][-1] + 1)
    places = _places(grid, numbers, shape)
    found = {
        (numbers[0][row], numbers[1][column]): at for at, (row, column) in enumerate(grid.cells) if grid.placed[at]
    }
    cores = [
        _core(grid, overview, f"{letters(cell[0])}-{cell[1] + 1}", cell, found.get(cell), places[cell], None)
        for cell in np.ndindex(shape)
    ]
    return cores + _strays(grid, overview, ~grid.placed)


def mapped_cores(grid: CoreGrid, overview: Overview, sheet: TmaMap, alignment: Alignment) -> list[Core]:
    """Every core of the map, found or not, and then those that the map doesn't account for."""
    index = alignment.orientation.as_scanned(np.arange(sheet.filled.size).reshape(sheet.filled.shape))
    places = _places(grid, list(alignment.lines), index.shape).reshape(-1, 2)[np.argsort(index.ravel())]
    is_core = (alignment.positions != OUTSIDE) & (grid.spots.fills >= LEAST_FILL)
    is_joined = is_core & grid.placed
    found = {int(alignment.positions[at]): int(at) for at in np.flatnonzero(is_joined)}
    cores = []
    for position, entry in enumerate(sheet.flat):
        if entry:
            cell = divmod(position, sheet.filled.shape[1])
            cores.append(
                _core(grid, overview, sheet.core_name(*cell), cell, found.get(position), places[position], entry)
            )
    return cores + _strays(grid, overview, ~is_joined & ((grid.spots.fills >= SOLID) | is_core))


def _places(grid: CoreGrid, numbers: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Where each cell should lie in the overview, given the numbers of the lines that were seen."""
    axes = []
    for lines, number, count in zip(grid.lattice.lines, numbers, shape, strict=True):
        seen, wanted = number != OUTSIDE, np.arange(count)
        axes.append(wanted + np.interp(wanted, number[seen], lines[seen] - number[seen]))
    straight = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return grid.lattice.centres(straight.reshape(-1, 2)).reshape(straight.shape)


def _strays(grid: CoreGrid, overview: Overview, which: np.ndarray) -> list[Core]:
    return [
        _core(grid, overview, f"stray-{number}", None, int(at), grid.spots.centres[at], None)
        for number, at in enumerate(np.flatnonzero(which), 1)
    ]


def _core(
    grid: CoreGrid,
    overview: Overview,
    name: str,
    cell: tuple[int, ...] | None,
    spot: int | None,
    place: np.ndarray,
    entry: Entry | None,
) -> Core:
    spots = grid.spots
    x, y = overview.to_level_0(place if spot is None else spots.centres[spot]).round(1).tolist()
    diameter = (np.median(spots.diameters) if spot is None else spots.diameters[spot]) * overview.downsample
    fill = 0 if spot is None else float(spots.fills[spot])
    return Core(name, (cell[0], cell[1]) if cell else None, x, y, round(float(diameter), 1), fill, entry)
