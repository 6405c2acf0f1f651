import pandas as pd
import pytest

from histomsi.cohort.clinical import ClinicalTable


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.fixture(scope="session")
def table_of():
    """A table of the given columns, for patients P0, P1 and so on."""

    def make(columns):
        frame = pd.DataFrame(columns)
        return ClinicalTable.read(frame.assign(patient=[f"P{row}" for row in range(len(frame))]))

    return make
