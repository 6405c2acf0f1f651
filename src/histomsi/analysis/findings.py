"""What an audit finds."""

from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["ok", "warning", "danger"]
SEVERITIES = ("danger", "warning", "ok")


@dataclass(frozen=True)
class Finding:
    kind: str
    column: str | None
    value: float | None  # None where the data don't define it
    severity: Severity
    message: str  # the figure, its test or interval, and what to do
    target: str | None = None
    measure: str = ""  # what `value` is
    low: float | None = None
    high: float | None = None
    p: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    plot: Any = field(default=None, repr=False, compare=False)  # data for the report's picture


def quoted_p(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
