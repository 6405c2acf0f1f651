"""Finding the table in a grid: titles and comments above the header, totals and footnotes below the rows."""

import re
from collections import Counter

import pandas as pd

from histomsi.cohort.grids import HEADER_WITHIN_ROWS, Grid, Row, usual_width
from histomsi.cohort.headers import patient_headers
from histomsi.errors import InputError

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average|median|count)( ?\(.*\))?:?", re.IGNORECASE)
_PROSE = re.compile(r"^[*†‡§]|: |:$|\S\s+\S+\s+\S|^(notes?|end)$|^\W+$", re.IGNORECASE)


def table_in(grid: Grid) -> pd.DataFrame:
    """The rows under the header, indexed by line number."""
    start = _header_position(grid.rows[:HEADER_WITHIN_ROWS])
    header = grid.rows[start][1]
    body = [row for row in grid.rows[start + 1 :] if row[1] != header and not _is_comment(row[1], len(header))]
    while len(body) > 1 and _is_footer(body[-1][1], body[0][1], len(header)):
        body.pop()
    _refuse_shifted_rows(grid.name, len(header), body)
    padding = [""] * len(header)
    cells = [(row + padding)[: len(header)] for _, row in body]
    frame = pd.DataFrame(cells, index=[line for line, _ in body], columns=range(len(header)), dtype=str)
    return with_headers(frame, header)


def with_headers(frame: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Name the columns, dropping blank ones and exact copies. Namesakes that differ are told apart by position."""
    header = [" ".join(name.split()) for name in header]
    kept: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        column = frame.iloc[:, position]
        is_copy = any(column.equals(frame.iloc[:, other]) for other in kept.get(name, []))
        if not is_copy and (name or column.ne("").any()):
            kept.setdefault(name, []).append(position)
    names = {
        position: name if name and len(positions) == 1 else f"{name} (column {position + 1})".strip()
        for name, positions in kept.items()
        for position in positions
    }
    order = sorted(names)
    return frame.iloc[:, order].set_axis([names[position] for position in order], axis=1).rename_axis("line")


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _header_position(rows: list[Row]) -> int:
    fills = [_filled(cells) for _, cells in rows]
    usual = max(Counter(fills).most_common(), key=lambda fill: (fill[0] > 1, fill[1]))[0]
    wide = [position for position, fill in enumerate(fills) if fill >= min(usual, 2) and 2 * fill >= usual]
    # A word that recurs, such as "case" beside "control", is a value and not a header.
    occurrences = Counter(cell for _, cells in rows for cell in set(cells))
    named = {
        position: found
        for position in wide
        if (found := patient_headers(cell for cell in rows[position][1] if occurrences[cell] < 4 and cell[-1:] != ":"))
    }
    if named:
        likeliest = set(patient_headers(header for found in named.values() for header in found))

        def merit(position: int) -> tuple[bool, bool, int]:
            # cBioPortal describes its columns in rows that start with #, but a real header may start with # too.
            is_described = rows[position][1][0].startswith("#") and len(rows[position][1][0]) > 1
            return not is_described, not likeliest.isdisjoint(named[position]), fills[position]

        return max(named, key=merit)
    full = [position for position in wide if fills[position] >= usual - max(1, usual // 4)]
    return next((position for position in full if not rows[position][1][0].startswith("#")), full[0])


def _is_sparse(cells: list[str], width: int) -> bool:
    return _filled(cells) == 1 or len(cells) < width


def _is_comment(cells: list[str], width: int) -> bool:
    return cells[0].startswith("# ") and _is_sparse(cells, width)


def _is_footer(cells: list[str], first_row: list[str], width: int) -> bool:
    """Whether the row starts like a total or a remark, in a column where the first row of data doesn't."""
    position = next(position for position, cell in enumerate(cells) if cell)
    above = "".join(first_row[position : position + 1])
    if _TOTAL.fullmatch(cells[position]):
        return not _TOTAL.fullmatch(above)
    return _is_sparse(cells, width) and bool(_PROSE.search(cells[position])) and not _PROSE.search(above)


def _refuse_shifted_rows(name: str, width: int, body: list[Row]) -> None:
    widest_expected = max(width, usual_width([cells for _, cells in body]))
    for line, cells in body:
        if any(cells[width:]) or (len(cells) > widest_expected and cells[width - 1]):
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells stand under {width} headers, so values may be in the wrong "
                "columns. Put quotes round any value that contains the separator, or add the missing header."
            )
