"""Reading TMA maps from CSV, TSV, xlsx and QuPath's .qpmap, as their owners saved them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from histomsi.cohort.grids import HEADER_WITHIN_ROWS, Grid, Row, read_grids
from histomsi.cohort.headers import patient_headers, slide_headers
from histomsi.cohort.layout import table_in
from histomsi.cohort.numbers import is_number
from histomsi.cohort.tables import TableSource, path_and_sheet, read_table, without_formula_guards
from histomsi.cohort.text import header_key, is_missing, listing, without_asides
from histomsi.errors import InputError
from histomsi.slides.tma.map_cells import Entry, is_blank, kind_of, read_cells
from histomsi.slides.tma.maps import TmaMap, count_of, counts_up, require_small, split_label, split_position

_HEADERS = {
    "row": re.compile(r"(tma|core|grid|array)?row(id|no|nr|number|index|label|letter)?"),
    "column": re.compile(r"(tma|core|grid|array)?col(umn)?(id|no|nr|number|index|label|letter)?"),
    "position": re.compile(r"(tma|grid|array)?(core|spot|pos|position|coordinates?|well)(id|name|label|position)?"),
    "kind": re.compile(r"(core|tissue|sample)?(type|kind)|tissue"),
    "glass": re.compile(r"(tma|glass|array)(id|name|no|nr|number|block|slide)?"),
}
_TITLE = re.compile(r"^#|:|\S\s+\S+\s+\S|(?<![a-z])(tma|map|array|block|sector|layout|notes?|total)(?![a-z])", re.I)


@dataclass(frozen=True)
class NamedMap:
    glass: str | None  # what the file calls its scan: a sheet's name, or a value in a column of glasses
    sheet: TmaMap


def read_maps(source: TableSource) -> list[NamedMap]:
    """Every map in a file. `book.xlsx#Name` picks a sheet."""
    if isinstance(source, pd.DataFrame):
        if _is_list_header([str(column) for column in source.columns]):
            return _listed(read_table(source), "the map", None)
        raise InputError("A map given as a DataFrame needs the columns row, column and patient.")
    path, wanted = path_and_sheet(Path(source).expanduser())
    grids = [grid for grid in read_grids(path) if grid.rows]
    if wanted is not None:
        titles = [grid.sheet for grid in grids if grid.sheet]
        if not (grids := [grid for grid in grids if header_key(grid.sheet or "") == header_key(wanted)]):
            raise InputError(f"{path.name} has no sheet {wanted!r}. Its sheets: {listing(titles) or 'none'}.")
    if not grids:
        raise InputError(f"{path.name} is empty. A map is a grid of patients' ids, or has a row for each core.")
    maps, refusals = [], []
    for grid in grids:
        try:
            maps += _maps_in(grid)
        except InputError as refusal:
            # A sheet of notes is passed over, but a faulty map isn't, or another sheet would be taken for it.
            if sum(sum(map(bool, cells)) > 1 for _, cells in grid.rows) > 1:
                raise
            refusals.append(refusal)
    if not maps:
        raise refusals[0]
    return maps


def _maps_in(grid: Grid) -> list[NamedMap]:
    if any(_is_list_header(cells) for _, cells in grid.rows[:HEADER_WITHIN_ROWS]):
        return _listed(without_formula_guards(table_in(grid)), grid.name, grid.sheet)
    return [NamedMap(grid.sheet, _drawn(grid))]


def _headed(headers: list[str], role: str) -> list[str]:
    return [header for header in headers if _HEADERS[role].fullmatch(header_key(without_asides(header)))]


def _is_list_header(cells: list[str]) -> bool:
    has_place = (_headed(cells, "row") and _headed(cells, "column")) or _headed(cells, "position")
    return bool(has_place) and not counts_up([cell for cell in cells if cell][1:])


def _listed(table: pd.DataFrame, name: str, sheet: str | None) -> list[NamedMap]:
    headers = list(table.columns)
    if table.empty:
        raise InputError(f"{name} has headers and no cores.")

    def only(role: str, found: list[str]) -> list[str]:
        if len(found) > 1:
            raise InputError(f"In {name}, any of {listing(found)} could give the {role}. Keep one, or rename the rest.")
        return table[found[0]].tolist() if found else []

    slides = slide_headers(headers)
    patients = only("patient", patient_headers(header for header in headers if header not in slides))
    if not patients:
        raise InputError(f"{name} has no column of patients among {listing(headers, 12)}. Head one 'patient'.")
    rows, columns = only("row", _headed(headers, "row")), only("column", _headed(headers, "column"))
    if rows and columns:
        written = [f"{row}, {column}" for row, column in zip(rows, columns, strict=True)]
        labels = [(split_label(row), split_label(column)) for row, column in zip(rows, columns, strict=True)]
        places = [(row[1], column[1]) if row and column else None for row, column in labels]
    else:
        written = only("position", _headed(headers, "position"))
        places = [split_position(position) for position in written]
    if not places:
        raise InputError(f"{name} needs columns headed row and column, or one headed core with names such as B7.")
    kinds = only("kind of core", _headed(headers, "kind")) or [""] * len(table)
    glasses = only("glass", slides or _headed(headers, "glass")) or [""] * len(table)
    entries = read_cells(set(patients))
    by_glass: dict[str, dict[tuple[str, str], Entry | None]] = defaultdict(dict)
    for line, glass, place, text, patient, kind in zip(
        table.index, glasses, places, written, patients, kinds, strict=True
    ):
        where = f"{name}, line {line}"
        if place is None:
            raise InputError(f"{where}: {text!r} is no place in a grid. Give a row and a column, such as B and 7.")
        if any(glasses) and not glass:
            raise InputError(f"{where} names no glass, though other lines do. Fill it in.")
        entry = with_kind(entries[patient], kind, where)
        place = place[0].lstrip("0") or "0", place[1].lstrip("0") or "0"
        if by_glass[glass].setdefault(place, entry) != entry:
            raise InputError(
                f"{where} gives the core {text!r} a second time, differently. If the map covers several scans, add a "
                "column headed glass; if it has blocks, number the rows and columns across them."
            )
    return [
        NamedMap(glass or sheet, _from_places(f"{name} ({glass})" if len(by_glass) > 1 else name, cores))
        for glass, cores in by_glass.items()
    ]


def with_kind(entry: Entry | None, description: str, where: str) -> Entry | None:
    if is_blank(description) or is_missing(description):
        return entry
    kind = kind_of(description)
    if kind is None:
        raise InputError(f"{where}: the kind of core is {description!r}. Write tumour, normal or control.")
    if kind == "tumour":
        return entry or Entry("unknown")
    return Entry(kind, entry.patient if entry and kind == "normal" else "")


def _from_places(name: str, cores: dict[tuple[str, str], Entry | None]) -> TmaMap:
    indices, labels = [], []
    for axis in zip(*cores, strict=True):
        if len({label.isdecimal() for label in axis}) > 1:
            raise InputError(f"{name} mixes letters and numbers in {listing(sorted(set(axis)), 12)}. Use one kind.")
        counts = np.array([count_of(label) for label in axis])
        indices.append(counts - min(counts.min(), 1))
        named = dict(zip(indices[-1].tolist(), axis, strict=True))
        labels.append([named.get(index, "") for index in range(indices[-1].max() + 1)])
    require_small(name, *map(len, labels))
    entries: list[list[Entry | None]] = [[None] * len(labels[1]) for _ in labels[0]]
    for row, column, entry in zip(*indices, cores.values(), strict=True):
        entries[row][column] = entry
    return TmaMap(name, entries, *labels)


def _drawn(grid: Grid) -> TmaMap:
    """In doubt, a line is kept as cores: one too many in the map leaves the offset open, and so can't shift an id."""
    rows = list(grid.rows)
    header = next((at for at in range(min(len(rows) - 1, HEADER_WITHIN_ROWS)) if _is_header(rows, at)), None)
    above = None if header is None else rows[header]
    rows = rows if header is None else [row for row in rows[header + 1 :] if above and row[1] != above[1]]
    shapes = {_shape(cell) for _, cells in rows if sum(map(bool, cells)) > 2 for cell in cells}
    rows = [row for row in rows if not _is_remark(row[1], shapes)]
    if above and not above[1][0]:  # a lone word among the rows' labels
        rows = [(line, cells) for line, cells in rows if any(cells[1:]) or split_label(cells[0])]
    rows = _without_plain_title(rows)
    if headers := [
        cell for _, cells in rows[:1] for cell in patient_headers(cells) if cell not in slide_headers(cells)
    ]:
        raise InputError(f"{grid.name} is a table with the column {headers[0]!r}. A map also needs row and column.")
    if not rows:
        return TmaMap(grid.name, [])
    lines = np.array([line for line, _ in rows])
    is_double_spaced = len(lines) > 2 and not (np.diff(lines) % 2).any()
    lines = (lines - lines[0]) // (2 if is_double_spaced else 1)
    width = max(at for _, cells in [*rows, *([above] if above else [])] for at, cell in enumerate(cells) if cell) + 1
    require_small(grid.name, lines[-1] + 1, width - 1)
    cells = np.full((lines[-1] + 2, width), "", object)
    for line, (_, row) in zip([-1, *lines], [above or (0, []), *rows], strict=True):
        cells[line + 1, : len(row)] = row[:width]
    cells = cells[:, (cells != "").any(axis=0).argmax() :]
    side, body = cells[1:, 0].tolist(), cells[1:, 1:]
    has_side = cells.shape[1] > 1 and _are_labels(
        side, body.ravel().tolist(), not split_label(cells[0, 0]) and bool(above)
    )
    top, body = (cells[0, 1:], body) if has_side else (cells[0], cells[1:])
    if has_side and body.shape[1] > 1 and body[:, -1].tolist() == side:  # the rows are labelled at both ends
        top, body = top[:-1], body[:, :-1]
    if has_side != bool(above) and all(_mostly(own, is_number) for own in (side if has_side else top, body.ravel())):
        raise InputError(
            f"The numbers in the first {'column' if has_side else 'row'} of {grid.name} could be labels or patients. "
            "Give both its rows and its columns labels, and leave the corner empty."
        )
    entries = read_cells(set(body.ravel()))
    row_labels, column_labels = ([(split_label(cell) or ("", ""))[1] for cell in edge] for edge in (side, top))
    return TmaMap(grid.name, [[entries[cell] for cell in row] for row in body], row_labels * has_side, column_labels)


def _without_plain_title(rows: list[Row]) -> list[Row]:
    """A word alone in the first row is a title, if it names no tissue and the ids below it have digits."""
    first, *others = [[cell for cell in cells if cell] for _, cells in rows] or [[]]
    is_word = len(first) == 1 and not re.search(r"\d", first[0]) and len(first[0]) > 2 and kind_of(first[0]) is None
    ids = [bool(re.search(r"\d", cell)) for cells in others for cell in cells]
    return rows[1:] if is_word and 2 * sum(ids) > len(ids) else rows


def _is_header(rows: list[Row], at: int) -> bool:
    cells, below = rows[at][1], [row for _, row in rows[at + 1 :]]
    if not all(sum(map(bool, row)) <= 2 or _TITLE.search(next(filter(None, row))) for _, row in rows[:at]):
        return False
    first = min(next(column for column, cell in enumerate(row) if cell) for row in [cells, *below])
    side = [row[first] for row in below if any(row[first + 1 :]) and not _is_remark(row)]
    others = [cell for row in below for cell in row]
    anywhere = not _mostly(others, split_label)  # among numbered patients, 7, 8, 9 are more of them
    if not split_label(cells[first]) and all(
        counts_up(own, from_anywhere=anywhere) for own in (cells[first + 1 :], side)
    ):
        return True
    return any(_are_labels(cells[start:], others, False) for start in (first, first + 1)[: 1 + (not cells[first])])


def _are_labels(cells: list[str], others: list[str], has_labelled_corner: bool) -> bool:
    """Patients too may be numbered from 1, but then the other cells count on from there."""
    if not counts_up(cells, from_anywhere=has_labelled_corner and not _mostly(others, split_label)):
        return False
    labels = [label for cell in cells if (label := split_label(cell))]
    highest = max(count_of(count) for _, count in labels)
    alike = (label for cell in others if (label := split_label(cell)) and label[0] == labels[0][0])
    counts_on = any(c.isdecimal() == labels[0][1].isdecimal() and count_of(c) <= 2 * highest + 1 for _, c in alike)
    return has_labelled_corner or not counts_on


def _mostly(cells: Iterable[str], fits: Callable[[str], object]) -> bool:
    filled = [bool(fits(cell)) for cell in cells if not is_blank(cell)]
    return 2 * sum(filled) > len(filled)


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"\b[^\W\d]\b", "a", cell))


def _is_remark(cells: list[str], id_shapes: Collection[str] = ()) -> bool:
    """A title, the name of a block, or a footnote. A last row may hold just one core."""
    filled = [cell for cell in cells if cell]
    is_marker = kind_of(filled[0]) == "control" and len(filled[0].split()) <= 3 and not re.search("[:=#]", filled[0])
    if len(filled) == 1 and (is_marker or _shape(filled[0]) in id_shapes):
        return False
    if filled[0].startswith("# ") or (len(filled) <= 2 and filled[0].endswith(":")):
        return True
    return len(filled) == 1 and bool(_TITLE.search(filled[0])) and not re.fullmatch(r"\S*\d[\W_]\S*\d", filled[0])
