"""A laboratory's map of a tissue microarray: drawn as a grid of ids, or listed with a row for each core."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from histomsi.cohort.text import listing
from histomsi.errors import InputError
from histomsi.slides.tma.map_cells import Entry

MAX_LINES = 100
_LABEL = re.compile(
    r"(?:(row|col(?:umn)?|unnamed|[rcxyv](?=\W?\d))[\W_]*)?(\d{1,3}|[a-z]|a[a-z])(?:[.,]0|\.)?", re.IGNORECASE
)
_POSITION = re.compile(r"([a-z]{1,2})[\W_]?(\d{1,3})|r?(\d{1,3})(?:[\W_]+c?|c)(\d{1,3})", re.IGNORECASE)


@dataclass(frozen=True)
class TmaMap:
    name: str
    entries: list[list[Entry | None]]  # by row and column
    row_labels: Sequence[str] = ()
    column_labels: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.filled.any():
            raise InputError(f"{self.name} has no cores. A map is a grid of patients' ids, or has a row for each core.")
        require_small(self.name, *self.filled.shape)
        spellings = defaultdict(set)
        for entry in filter(None, self.flat):
            spellings[entry.patient.casefold()].add(entry.patient)
        if torn := [sorted(names) for names in spellings.values() if len(names) > 1]:
            raise InputError(f"{self.name} has ids that differ only in case: {listing(torn[0])}. Spell them alike.")

    @cached_property
    def filled(self) -> np.ndarray:
        return np.array([[entry is not None for entry in row] for row in self.entries], bool)

    @cached_property
    def flat(self) -> list[Entry | None]:
        return [entry for row in self.entries for entry in row]

    @cached_property
    def by_name(self) -> dict[str, Entry | None]:
        return {self.core_name(row, column): self.entries[row][column] for row, column in np.argwhere(self.filled)}

    def owner_codes(self) -> np.ndarray:
        """A number for each cell, the same where swapping two cores would change nothing."""
        codes: dict[Entry | None, int] = {}
        return np.array([codes.setdefault(entry, len(codes)) for entry in self.flat])

    def core_name(self, row: int, column: int) -> str:
        """By the map's own labels where they tell its cores apart. Rows and columns count from 0."""
        first, second = self._labels[0][row], self._labels[1][column]
        # A spreadsheet would turn 2-7 into a date.
        return f"R{first}-C{second}" if (first + second).isdecimal() else f"{first}-{second}"

    @cached_property
    def _labels(self) -> list[Sequence[str]]:
        rows, columns = self.filled.shape
        usual = [[letters(row) for row in range(rows)], [str(column + 1) for column in range(columns)]]
        given = (self.row_labels, self.column_labels)
        return [
            own if _tell_apart(own, self.filled.sum(axis=1 - axis) > 0) else usual[axis]
            for axis, own in enumerate(given)
        ]


def _tell_apart(labels: Sequence[str], is_used: np.ndarray) -> bool:
    used = [label.casefold() for label, its in zip(labels, is_used, strict=False) if its and label]
    return len(set(used)) == is_used.sum()


def require_small(name: str, rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_LINES:
        raise InputError(
            f"{name} spans {rows} rows and {columns} columns, and a TMA map may have {MAX_LINES} of each. A list of "
            "cores needs columns headed row, column and patient."
        )


def letters(index: int) -> str:
    """A for 0, as QuPath names rows."""
    return (letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def split_label(label: str) -> tuple[str, str] | None:
    """The word and the count in a label of a row or column, such as "B", "07" or "Col 3"."""
    found = _LABEL.fullmatch(label)
    return ((found[1] or "").lower(), found[2].upper()) if found else None


def count_of(label: str) -> int:
    """2 for both "2" and "B"."""
    if label.isdecimal():
        return int(label)
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(label.upper()[::-1]))


def split_position(name: str) -> tuple[str, str] | None:
    """The row and column in a core's name, such as "B7", "B-7", "2-7" or "r2c7"."""
    found = _POSITION.fullmatch(name)
    return ((found[1] or found[3]).upper(), found[2] or found[4]) if found else None


def counts_up(cells: Sequence[str], *, from_anywhere: bool = False) -> bool:
    """Whether cells read like the labels of rows or columns: in steps of one from an end, perhaps block by block."""
    labels = [split_label(cell) for cell in cells if cell]
    if len(labels) < 2 or len({label and (label[0], label[1].isdecimal()) for label in labels}) > 1 or not labels[0]:
        return False
    counts = [count_of(label[1]) for label in labels if label]
    counts = counts if counts[0] < counts[1] else counts[::-1]
    # A gutter may use up a number, and the letter I is often left out.
    steps = [after - before for before, after in pairwise(counts) if after > 1]
    return (from_anywhere or counts[0] <= 1) and set(steps) <= {1, 2} and 2 * steps.count(1) >= len(counts) - 1
