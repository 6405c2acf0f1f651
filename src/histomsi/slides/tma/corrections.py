"""Cores that a user has drawn or corrected: QuPath's .qptma or GeoJSON, or an edited cores.csv."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from histomsi.cohort.grids import HEADER_WITHIN_ROWS, MAX_BYTES, read_grids
from histomsi.cohort.numbers import parse_numbers
from histomsi.cohort.tables import find_column, read_table
from histomsi.cohort.text import header_key, listing, value_key
from histomsi.errors import InputError, RegionError
from histomsi.slides.roi import polygons_in
from histomsi.slides.tma.cores import Core
from histomsi.slides.tma.detection import Spots
from histomsi.slides.tma.grid import MAX_CORES, CoreGrid, find_grid
from histomsi.slides.tma.lattice import fit_lattice
from histomsi.slides.tma.map_cells import read_cells
from histomsi.slides.tma.map_files import with_kind
from histomsi.slides.tma.maps import MAX_LINES, count_of, split_position
from histomsi.slides.tma.overview import Overview

QUPATH_SUFFIXES = {".qptma", ".geojson", ".json"}
EXPORT_AGAIN = "Export the cores from QuPath again, as TMA data or as GeoJSON"
_PRESENT = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclass(frozen=True)
class DrawnCores:
    path: Path
    cores: list[Core]
    from_corner: bool  # whether they are measured as QuPath does, from the corner of the scanned area
    image: str = ""  # the scan that the file says they were drawn on

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def has_patients(self) -> bool:
        return any(core.patient for core in self.cores)

    def on(self, overview: Overview) -> list[Core]:
        left, top = (overview.corner * self.from_corner).tolist()
        return [replace(core, x=core.x + left, y=core.y + top) for core in self.cores]


def holds_cores(path: Path) -> bool:
    """Whether a file given as a map has the cores' own places in it."""
    if path.suffix.lower() in QUPATH_SUFFIXES:
        return True
    rows = (cells for grid in read_grids(path) for _, cells in grid.rows[:HEADER_WITHIN_ROWS]) if path.is_file() else ()
    return any({"x", "y", "diameter", "present"} <= set(map(header_key, cells)) for cells in rows)


def read_drawn_cores(path: Path, glass: str) -> DrawnCores:
    suffix = path.suffix.lower()
    try:
        drawn = (
            _qptma(path) if suffix == ".qptma" else _geojson(path) if suffix in QUPATH_SUFFIXES else _table(path, glass)
        )
    except OSError as error:
        raise InputError(f"Can't open {path}: {error.strerror}. Check the path.") from None
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError) as error:
        raise InputError(f"The cores in {path.name} can't be read. {EXPORT_AGAIN}.") from error
    if not 0 < sum(core.present for core in drawn.cores) <= MAX_CORES:
        raise InputError(f"{path.name} must hold from 1 to {MAX_CORES:,} cores that aren't missing. {EXPORT_AGAIN}.")
    if faulty := [c.name for c in drawn.cores if not (np.isfinite([c.x, c.y, c.diameter]).all() and c.diameter > 0)]:
        raise InputError(f"In {path.name}, {listing(faulty)} has no place or no size. {EXPORT_AGAIN}.")
    names = Counter(core.name.casefold() for core in drawn.cores)
    cells = Counter(core.cell for core in drawn.cores if core.cell)
    if twice := [
        core.name for core in drawn.cores if names[core.name.casefold()] > 1 or (core.cell and cells[core.cell] > 1)
    ]:
        raise InputError(f"{path.name} has several cores with the name or place of {twice[0]!r}. Keep one of them.")
    if any(not 0 <= index < MAX_LINES for cell in cells for index in cell):
        raise InputError(f"The rows and columns in {path.name} must count from 1 to {MAX_LINES} at most.")
    return drawn


def drawn_grid(cores: list[Core], overview: Overview) -> CoreGrid:
    """The user's rows and columns, turned as they lie in the scan. Cores with no names are sorted as found ones are."""
    centres = overview.from_level_0(np.array([(core.x, core.y) for core in cores]))
    diameters = np.array([core.diameter / overview.downsample for core in cores])
    spots = Spots(centres, diameters, np.ones(len(cores)), np.zeros(len(cores), bool))
    present, named = np.array([(core.present, core.cell is not None) for core in cores]).T
    if named[present].mean() < 0.5:
        return find_grid(spots[present])
    lattice = fit_lattice(centres[named], float(np.median(spots.diameters)))
    places, cells = lattice.straightened(centres), np.array([core.cell or (-1, -1) for core in cores])

    def lines_along(axis: int, numbers: np.ndarray) -> np.ndarray:
        middles = {number: np.median(places[numbers == number, axis]) for number in np.unique(numbers[named])}
        return np.where(named, [middles.get(number, 0) for number in numbers], places[:, axis])

    readings = [np.column_stack([lines_along(axis, cells[:, axis ^ swap]) for axis in (0, 1)]) for swap in (0, 1)]
    own = min(readings, key=lambda reading: np.abs(reading - places).sum())
    lines = []
    for values in own.T:
        # An empty line within the grid may be a gutter, and its gap says as much.
        seen = values[named & present]
        lines.append(np.unique(values[named & (present | (values < seen.min()) | (values > seen.max()))]))
    if min(np.diff(axis).min(initial=1) for axis in lines) < 0.4:
        raise RegionError("the cores' names don't follow their rows and columns", "Relabel the grid in QuPath")
    cells = np.column_stack(
        [np.abs(values[:, None] - axis).argmin(axis=1) for values, axis in zip(own.T, lines, strict=True)]
    )
    lattice = replace(lattice, lines=(lines[0], lines[1]), has_rival=False)
    return CoreGrid(spots[present], cells[present], named[present], lattice, is_drawn=True)


def _qptma(path: Path) -> DrawnCores:
    numbered = read_grids(path)[0].rows
    rows = [cells for _, cells in numbered]
    width, height = (
        next(int(found[1]) for cells in rows if (found := re.fullmatch(rf"TMA grid {side}: *(\d+)", cells[0])))
        for side in ("width", "height")
    )
    start = next(at for at, cells in enumerate(rows) if cells[0] == "Core name")
    records = [dict(zip(rows[start], cells, strict=False)) for cells in rows[start + 1 :]]
    if len(records) != width * height:
        raise InputError(f"{path.name} lists {len(records)} cores for a grid of {height} × {width}. {EXPORT_AGAIN}.")
    ids = [record.get("Case ID") or record.get("Unique ID", "") for record in records]
    entries, cores = read_cells(set(ids)), []
    for at, (record, case) in enumerate(zip(records, ids, strict=True)):
        if record["X"]:
            x, y, wide, tall = (float(record[key]) for key in ("X", "Y", "Width", "Height"))
            shape = x + wide / 2, y + tall / 2, (wide + tall) / 2, float(_PRESENT[value_key(record["Present"])])
            cores.append(Core(record["Core name"] or f"core-{at + 1}", divmod(at, width), *shape, entries[case]))
    return DrawnCores(path, cores, True, "".join(dict(numbered).get(2, [])[:1]))


def _geojson(path: Path) -> DrawnCores:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Export only the cores.")
    features = [(feature.get("properties") or {}, feature) for feature in _features(json.loads(path.read_bytes()))]
    kinds = [own.get("objectType", own.get("object_type")) for own, _ in features]
    wanted = {"tmaCore", "tma_core"} if {"tmaCore", "tma_core"} & set(kinds) else {"annotation", None}
    features = [feature for feature, kind in zip(features, kinds, strict=True) if kind in wanted]
    notes = [own.get("metadata") or {} for own, _ in features]
    ids = [str(note.get("Case ID") or note.get("Unique ID") or "").strip() for note in notes]
    entries, cores = read_cells(set(ids)), []
    for at, ((own, feature), case) in enumerate(zip(features, ids, strict=True)):
        outline = np.concatenate([rings[0] for rings in polygons_in(feature["geometry"])])
        x, y = ((outline.min(axis=0) + outline.max(axis=0)) / 2).tolist()
        name, size = str(own.get("name") or f"core-{at + 1}"), float(np.ptp(outline, axis=0).mean())
        cores.append(Core(name, _cell(name), x, y, size, float(not own.get("isMissing")), entries[case]))
    first = np.min([core.cell for core in cores if core.cell] + [(0, 0)], axis=0).tolist()  # names may count from 0
    cores = [replace(c, cell=c.cell and (c.cell[0] - first[0], c.cell[1] - first[1])) for c in cores]
    return DrawnCores(path, cores, True)


def _features(node: Any) -> Iterator[dict[str, Any]]:
    for feature in node if isinstance(node, list) else node.get("features", [node]):
        if feature["geometry"]:
            yield feature


def _cell(name: str) -> tuple[int, int] | None:
    position = split_position(name)
    return (count_of(position[0]) - 1, count_of(position[1]) - 1) if position else None


def _table(path: Path, glass: str) -> DrawnCores:
    table = read_table(path).rename(columns=header_key)
    if "glass" in table and table["glass"].nunique() > 1:
        table = table[table["glass"] == glass]
    x, y, diameters = (parse_numbers(table[find_column(table, name)]) for name in ("x", "y", "diameter"))
    entries, cores = read_cells(set(table.get("patient", [])) | {""}), []
    for line, own in table.iterrows():
        where = f"{path.name}, line {line}"
        if (present := _PRESENT.get(value_key(own.get("present", "true")))) is None:
            raise InputError(f"{where}: present is {own['present']!r}. Write true or false.")
        entry = with_kind(entries[own.get("patient", "")], own.get("kind", ""), where)
        cell = _cell(f"{own.get('row')}-{own.get('column')}")
        cores.append(Core(own.get("core") or f"core-{line}", cell, x[line], y[line], diameters[line], present, entry))
    return DrawnCores(path, cores, False, next(iter(table.get("glass", [])), ""))
