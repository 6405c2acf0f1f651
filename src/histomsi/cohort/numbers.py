"""Numbers as people type them: decimal points or commas, digit groups and percent signs."""

import math
import re

import pandas as pd

from histomsi.cohort.text import is_missing
from histomsi.errors import InputError


def _notation(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+"
    return re.compile(rf"[+-]?(({whole})([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?", re.ASCII)


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}
_PLAIN_SIGNS = str.maketrans("−–\u00a0\u202f\u2009", "--   ")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # as East Asian keyboards type them


def parse_numbers(series: pd.Series, *, lenient: bool = False) -> pd.Series:
    """Floats, with NaN for missing values. Other text is an error, or NaN too if `lenient`.

    1,234 is read by the decimal mark of the column's other values, and is an error if they don't settle it.
    """
    series = series.map(lambda text: text if text.isascii() else text.translate(_FULL_WIDTH))
    readings = {text: _readings(text) for text in series.unique().tolist()}
    marks = {mark for by_mark in readings.values() if len(by_mark) == 1 for mark in by_mark}
    numbers = {}
    for text, by_mark in readings.items():
        if len(set(by_mark.values())) > 1:
            if len(marks) > 1 or (not marks and "," in text):
                raise InputError(
                    f"{_place(series, text)} could be {by_mark['.']:g} or {by_mark[',']:g}. "
                    "Write the column with decimal points and without thousands separators."
                )
            numbers[text] = by_mark[next(iter(marks), ".")]
        elif by_mark or lenient or is_missing(text):
            numbers[text] = next(iter(by_mark.values()), math.nan)
        else:
            raise InputError(f"{_place(series, text)} is not a number. Correct it, or leave the cell empty.")
    percents = [text for text in numbers if text.endswith("%") and readings[text]]
    if percents and (bare := next((text for text in numbers if numbers[text] > 1 and text[-1] != "%"), None)):
        raise InputError(f"{_place(series, bare)} has no % sign, but {percents[0]!r} has. Write all values alike.")
    return series.map(numbers).astype(float)


def is_number(text: str) -> bool:
    return bool(_readings(text))


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that can explain the text."""
    text = text.translate(_FULL_WIDTH)
    digits = text.translate(_PLAIN_SIGNS).removesuffix("%").strip()
    readings = {}
    for mark, notation in _NOTATIONS.items():
        if notation.fullmatch(digits):
            value = float(re.sub(rf"[^-\deE{mark}]", "", digits).replace(",", "."))
            if math.isfinite(value):
                readings[mark] = value / 100 if text.endswith("%") else value
    return readings


def _place(series: pd.Series, text: str) -> str:
    return f"Column {series.name!r}, {series.index.name or 'row'} {series.index[series == text][0]}: {text!r}"
