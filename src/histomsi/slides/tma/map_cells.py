"""What a cell of a TMA map says: a patient's tumour, normal tissue, a control, or nothing."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from histomsi.cohort.text import is_missing, plain, value_key, value_keys, words

Kind = Literal["tumour", "normal", "control", "unknown"]

_BLANK = value_keys(", -, --, ---, x, xx, xxx, empty, blank, none, null, nan, gap, space, spacer, no core, vacant")
# R and spreadsheets fill gaps with these. Were one an id, its core would be refused for lying where the map has none.
_FILLERS = {"n/a", "#n/a", "<na>", "na", "0", "0.0"}
_CONTROL = set(
    """control controls ctrl ctl marker orientation landmark ink dye liver tonsil placenta kidney spleen testis
    appendix muscle skin lung brain pancreas prostate thyroid cellline""".split()  # noqa: SIM905
)
_NORMAL = {"normal", "norm", "nat", "mucosa", "benign", "healthy", "adjacent", "nontumour", "nontumor", "nonneoplastic"}
_TUMOUR = set(
    """t tumour tumor tumoral tum tu cancer carcinoma adenocarcinoma crc malignant primary metastasis invasive front
    centre center case sample patient""".split()  # noqa: SIM905
)
_BRACKETED = re.compile(r"(.*?\S)\s*[(\[](.+)[)\]]")
_MARK_AFTER = re.compile(r"(.*?[^\W_])[\s_:/-]+((?:normal|tumou?r|nat)\b.*)", re.IGNORECASE)
_MARK_BEFORE = re.compile(r"(normal|tumou?r)[\s_:/-]+(.*\d.*)", re.IGNORECASE)
_LETTER_AFTER = re.compile(r"(.*\d)[\s_-]?([NT])\d?")


@dataclass(frozen=True)
class Entry:
    kind: Kind
    patient: str = ""  # a control has none, and a normal core may have none


def kind_of(description: str) -> Kind | None:
    """What words such as "adjacent normal" or "tonsil" say that a core is."""
    parts = set(words(re.sub(r"\b(non|cell)[\s_-]+", r"\1", plain(description))))
    if parts & {"control", "controls", "ctrl", "marker", "orientation"}:
        return "control"
    if parts & _NORMAL or parts == {"n"}:
        return "normal"
    return "tumour" if parts & _TUMOUR else "control" if parts & _CONTROL else None


def is_blank(cell: str) -> bool:
    return value_key(cell) in _BLANK or plain(cell) in _FILLERS


def read_cells(cells: Collection[str]) -> dict[str, Entry | None]:
    """Each spelling's entry. They are read together, since 12N is normal tissue only beside a 12 or a 12T."""
    # pandas writes 12 as 12.0 in a column with gaps.
    decimals = [cell for cell in cells if re.fullmatch(r"\d+\.\d+", cell)]
    if decimals and all(cell.endswith(".0") for cell in decimals):
        whole = {cell: cell[:-2] if cell in decimals else cell for cell in cells}
        entries = read_cells(set(whole.values()))
        return {cell: entries[whole[cell]] for cell in cells}
    lettered = {cell: found.groups() for cell in cells if (found := _LETTER_AFTER.fullmatch(cell))}
    tumours = {*cells, *(stem for stem, letter in lettered.values() if letter == "T")}
    uses_letters = any(letter == "N" and stem in tumours for stem, letter in lettered.values())
    return {
        cell: Entry("normal" if lettered[cell][1] == "N" else "tumour", lettered[cell][0])
        if uses_letters and cell in lettered
        else _entry(cell)
        for cell in cells
    }


def _entry(cell: str) -> Entry | None:
    if is_blank(cell):
        return None
    if is_missing(cell):
        return Entry("unknown")
    marked = [found.groups() for pattern in (_BRACKETED, _MARK_AFTER) if (found := pattern.fullmatch(cell))]
    marked += [found.groups()[::-1]] if (found := _MARK_BEFORE.fullmatch(cell)) else []
    for patient, mark in marked:
        if (kind := kind_of(mark)) and _described(patient) is None:
            return Entry(kind, "" if kind == "control" else patient)
    return _described(cell) or Entry("tumour", cell)


def _described(cell: str) -> Entry | None:
    """A cell that names a tissue in place of a patient, such as "liver 2". LUNG-0042 is an id."""
    kind = kind_of(re.sub(r"(?<=[^\W\d])\d{1,2}$", "", cell)) if cell.casefold() != "n" or cell == "N" else None
    is_id = re.search(r"\d{3}", cell) and not re.search("control|ctrl|marker|normal", cell, re.IGNORECASE)
    is_numbered_letter = re.fullmatch(r"[Nn][\W_]?\d+", cell)
    return Entry(kind) if kind and kind != "tumour" and not is_id and not is_numbered_letter else None
