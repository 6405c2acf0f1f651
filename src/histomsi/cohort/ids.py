"""TCGA barcodes, wherever they stand in a name."""

import re

_PATIENT = r"(?<![A-Z0-9])TCGA[-_.]([A-Z0-9]{2})[-_.]([A-Z0-9]{4})(?![A-Z0-9])"
_SAMPLE_PORTION_SLIDE = r"[-_.](\d\d[A-Z]?)[-_.](\d\d)[-_.]((?:DX|TS|BS|MS)[A-Z0-9]?)(?![A-Z0-9])"
_PATIENT_BARCODE = re.compile(_PATIENT, re.IGNORECASE | re.ASCII)
_SLIDE_BARCODE = re.compile(_PATIENT + _SAMPLE_PORTION_SLIDE, re.IGNORECASE | re.ASCII)


def tcga_patient(name: str) -> str | None:
    """The patient's barcode in `name`, such as TCGA-AA-3837."""
    return _standard_spelling(_PATIENT_BARCODE.search(name))


def tcga_slide(name: str) -> str | None:
    """The slide's barcode in `name`, such as TCGA-AA-3837-01Z-00-DX1."""
    return _standard_spelling(_SLIDE_BARCODE.search(name))


def _standard_spelling(found: re.Match[str] | None) -> str | None:
    return "-".join(["TCGA", *found.groups()]).upper() if found else None
