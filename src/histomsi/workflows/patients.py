"""Joining regions to patients, and patients to their table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import pandas as pd

from histomsi.cohort.clinical import ClinicalTable
from histomsi.cohort.ids import tcga_patient
from histomsi.cohort.labels import LabelCoding
from histomsi.cohort.tables import TableSource
from histomsi.cohort.text import counted, listing
from histomsi.errors import InputError
from histomsi.slides.bags import Bag, RegionTiles
from histomsi.slides.regions import Region
from histomsi.workflows.record import RunRecord
from histomsi.workflows.slide_run import SlideOptions


class TableOptions(TypedDict, total=False):
    slide_table: TableSource | None
    patient_column: str | None
    positive: Sequence[str]
    negative: Sequence[str]


class CohortOptions(SlideOptions, TableOptions, total=False):
    pass


def slide_options(options: CohortOptions) -> SlideOptions:
    return {name: value for name, value in options.items() if name not in TableOptions.__annotations__}  # type: ignore[return-value]


@dataclass(frozen=True)
class Patients:
    table: ClinicalTable | None
    owners: dict[str, str]  # each region's patient, spelled as the table spells them if it has them
    options: TableOptions
    record: RunRecord

    @classmethod
    def join(
        cls, regions: Sequence[Region], clinical: TableSource | None, options: TableOptions, record: RunRecord
    ) -> "Patients":
        table = None if clinical is None else ClinicalTable.read(clinical, options.get("patient_column"))
        names = [region.name for region in regions]
        listed = table.slide_owners(names) if table else {}
        if (source := options.get("slide_table")) is not None:
            listed = _with_slide_table(listed, source, names, options.get("patient_column"))
        if listed and (unlisted := [name for name in names if name not in listed and not tcga_patient(name)]):
            record.note(f"No table lists {counted(len(unlisted), 'slide')}, named as patients: {listing(unlisted)}.")
        owners = {name: listed.get(name) or tcga_patient(name) or name for name in names}
        if table:
            matching = table.match(owners.values())
            if not matching.rows:
                raise InputError(
                    f"No patient is in both {table.name}, which has {listing(matching.without_image, 3)}, and the "
                    f"images, which have {listing(matching.without_row, 3)}. Add a slide column that gives each "
                    f"file's name, or use --slide-table. {' '.join(matching.hints)}".strip()
                )
            if matching.without_row:
                unmatched = f"{counted(len(matching.without_row), 'patient')}: {listing(matching.without_row)}"
                record.note(f"{table.name} has no row for {unmatched}.")
            record.note(*matching.hints)
            record.counts["images_without_row"] = len(matching.without_row)
            record.counts["rows_without_image"] = len(matching.without_image)
            record.unmatched = {"without_row": matching.without_row, "without_image": matching.without_image}
            owners = {name: matching.rows.get(patient, patient) for name, patient in owners.items()}
        return cls(table, owners, options, record)

    @property
    def names(self) -> list[str]:
        return sorted(set(self.owners.values()))

    def bags(self, results: Sequence[RegionTiles]) -> list[Bag]:
        regions = defaultdict(list)
        for tiles in results:
            regions[self.owners[tiles.region.name]].append(tiles)
        return [Bag(patient, regions[patient]) for patient in sorted(regions)]

    def labels(self, target: str, coding: LabelCoding | None = None) -> tuple[pd.Series, LabelCoding]:
        """1, 0 or NaN for each patient with an image."""
        assert self.table
        labels = self.table.labels(target, self.options.get("positive", ()), self.options.get("negative", ()), coding)
        self.record.note(*labels.notes)
        return labels.values.reindex(self.names), labels.coding

    def column(self, name: str, patients: Sequence[str]) -> pd.Series:
        """A column's text for these patients. `site` falls back on the hospital in TCGA barcodes."""
        assert self.table
        barcodes = [tcga_patient(patient) or "" for patient in patients]
        if name == "site" and not self.table.has(name) and any(barcodes):
            return pd.Series([barcode[5:7] for barcode in barcodes], index=patients, name=name)
        return self.table.column(name, patients).reindex(patients).fillna("")


def _with_slide_table(
    listed: dict[str, str], source: TableSource, names: list[str], header: str | None
) -> dict[str, str]:
    table = ClinicalTable.read_preferring(source, header)
    owners = table.slide_owners(names)
    if not owners:
        raise InputError(
            f"{table.name} lists none of the slides, such as {listing(names, 3)}. It needs a column of patients, and "
            "one headed slide or filename."
        )
    if torn := [name for name in owners if listed.get(name, owners[name]) != owners[name]]:
        raise InputError(
            f"{table.name} and the clinical table give {listing(torn)} to different patients. Correct one."
        )
    return listed | owners
