"""Finding the scores in a table: ours, STAMP's or anyone's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from histomsi.cohort.labels import interpret
from histomsi.cohort.numbers import is_number, parse_numbers
from histomsi.cohort.tables import columns_named, find_column, table_name
from histomsi.cohort.text import is_missing, listing, value_key, words
from histomsi.cohort.vocabulary import usual_labels
from histomsi.errors import InputError

_OUR_SCORE = re.compile(r"(.+?)[\W_]+score", re.IGNORECASE)
_SCORE_WORD = re.compile(r"y?(scores?|proba?s?|probabilit(y|ies)|preds?|predict(ions?|ed)|logits?|hat)|risk|output|p")
_FILLER_WORD = re.compile(r"y|1|of|mean|avg|average|pos|positive|class|model|patient|final|test")
_PREDICTED_WORD = re.compile(r"pred(icted|iction)?")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)


@dataclass(frozen=True)
class ScoreColumn:
    subject: str
    """What the header says is scored, such as msi; "" for a plain "score"."""
    header: str
    call: str | None = None
    image: str | None = None
    classes: tuple[str, ...] = ()
    """STAMP has a column `<subject>_<class>` for each, and its `call` column names a class."""

    @property
    def headers(self) -> list[str]:
        scores = [f"{self.subject}_{name}" for name in self.classes] or [self.header]
        return [*scores, *filter(None, (self.call, self.image))]

    def read(self, rows: pd.DataFrame, positive: Sequence[str], negative: Sequence[str]) -> dict[str, pd.Series]:
        """Numbers under the suffixes that predictions.csv gives them."""
        if not self.classes:
            headers = {"score": self.header, "call": self.call, "image_score": self.image}
            return {
                suffix: read_flags(rows[header]) if suffix == "call" else _read_scores(rows[header])
                for suffix, header in headers.items()
                if header
            }
        # Values that aren't among the classes are meant for the clinical table.
        keys = set(map(value_key, self.classes))
        positive, negative = ([value for value in side if value_key(value) in keys] for side in (positive, negative))
        labels, _ = interpret(pd.Series(self.classes, name=self.subject), positive, negative, None)
        wanted = [_read_scores(rows[f"{self.subject}_{name}"]) for name in self.classes if labels.get(name) == 1]
        if not wanted:
            raise InputError(f"Say with --positive which of the classes {listing(self.classes)} is scored.")
        # Rounded probabilities of several classes can add up to a little over 1.
        score = pd.concat(wanted, axis=1).sum(axis=1, skipna=False).clip(upper=1)
        return {"score": score, "call": rows[self.call].map({name: labels.get(name, 0) for name in self.classes})}


def find_score_columns(rows: pd.DataFrame, patient_column: str, named: str | None) -> list[ScoreColumn]:
    if named:
        return [_plain_column(rows, find_column(rows, named))]
    if stamp := _stamp_columns(rows):
        return stamp
    images = {f"{header.removesuffix('_score')}_image_score" for header in rows.columns if header.endswith("_score")}
    headers = [header for header in rows.columns if header != patient_column and header not in images]
    numeric = [header for header in headers if _holds_numbers(rows[header])]
    # A column of 0 and 1 beside finer scores holds calls or labels.
    named_so = [header for header in numeric if any(map(_SCORE_WORD.fullmatch, words(header)))]
    fine = [header for header in named_so if _has_fractions(rows[header]) or rows[header].nunique() > 3]
    found = [header for header in headers if header.endswith("_score") or header in fine]
    found = found or named_so or [header for header in numeric if _has_fractions(rows[header])]
    if not found:
        raise InputError(
            f"No column of {table_name(rows)} looks like scores. It has {listing(rows.columns, most=20)}. "
            "Name one with --score-column."
        )
    return [_plain_column(rows, header) for header in found]


def model_outputs(rows: pd.DataFrame, columns: Sequence[ScoreColumn]) -> set[str]:
    """The headers of scores and of anything else that a model predicted."""
    calls = {header.removesuffix("_score") + "_call" for header in rows.columns if header.endswith("_score")}
    predicted = {header for header in rows.columns if any(map(_PREDICTED_WORD.fullmatch, words(header)))}
    return {header for column in columns for header in column.headers} | (calls & set(rows.columns)) | predicted


def read_flags(cells: pd.Series) -> pd.Series:
    """1, 0 or NaN from a column of calls or of yes and no."""
    labels = usual_labels("", [value for value in cells.unique().tolist() if not is_missing(value)])
    for value in cells.unique().tolist():
        if value not in labels and not is_missing(value):
            raise InputError(f"Column {cells.name!r} has {value!r}. Write 1 or 0, or remove the column.")
    return cells.map(labels).astype(float)


def _plain_column(rows: pd.DataFrame, header: str) -> ScoreColumn:
    rest = [word for word in words(header) if not (_SCORE_WORD.fullmatch(word) or _FILLER_WORD.fullmatch(word))]
    ours = _OUR_SCORE.fullmatch(header)
    subject = ours[1] if ours and rest else "_".join(rest)
    companions = (columns_named(rows, f"{subject}_{kind}") for kind in ("call", "image_score"))
    call, image = (next((found for found in headers if found != header), None) for headers in companions)
    return ScoreColumn(subject, header, call, image)


def _stamp_columns(rows: pd.DataFrame) -> list[ScoreColumn]:
    found = []
    for call in (header for header in rows.columns if header == "pred" or header.startswith("pred_")):
        predicted = [value for value in rows[call].unique().tolist() if value]
        if not predicted:
            continue
        subjects = [header.removesuffix(f"_{predicted[0]}") for header in rows if header.endswith(f"_{predicted[0]}")]
        for subject in subjects if call == "pred" else [call.removeprefix("pred_")]:
            classes = [header.removeprefix(f"{subject}_") for header in rows if header.startswith(f"{subject}_")]
            if len(classes) > 1 and set(predicted) <= set(classes):
                found.append(ScoreColumn(subject, f"{subject}_*", call, classes=tuple(classes)))
    return found


def _holds_numbers(cells: pd.Series) -> bool:
    """By most of its first values, so that a stray word is reported rather than hiding the column."""
    values = [value for value in cells[cells != ""].head(200).tolist() if not is_missing(value)]
    return sum(map(is_number, values)) > len(values) / 2


def _has_fractions(cells: pd.Series) -> bool:
    return bool(parse_numbers(cells.head(200), lenient=True).mod(1).gt(0).any())


def _read_scores(cells: pd.Series) -> pd.Series:
    infinite = cells.map(_INFINITY.fullmatch).notna()
    return parse_numbers(cells.mask(infinite, "")).mask(infinite, float("inf"))
