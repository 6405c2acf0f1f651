"""The bags and table columns that `train` and `audit` work on."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from histomsi.analysis.subgroups import names_a_place
from histomsi.cohort.ids import tcga_patient
from histomsi.cohort.labels import LabelCoding
from histomsi.cohort.text import counted, listing
from histomsi.errors import InputError, RegionError
from histomsi.methods.model import Predictor, score_shift
from histomsi.methods.recipe import Recipe
from histomsi.methods.validation import require_both_classes
from histomsi.runtime.runner import Runner, disagreement
from histomsi.slides.bags import Bag, RegionTiles
from histomsi.slides.extraction import Extractor
from histomsi.workflows.patients import Patients
from histomsi.workflows.slide_run import SlideRun

CHECKED_REGIONS = 8
CHECKED_TILES = 12


def training_bags(
    run: SlideRun, patients: Patients, wanted: Collection[str], recipe: Recipe, *, fp32: bool = False
) -> tuple[list[Bag], Callable[[Sequence[Predictor]], bool]]:
    """The wanted patients' bags, and a check of their precision against fp32 for the heads fitted on them."""
    extractor = run.extractor(recipe, fp32=fp32, scoring=True, views=recipe.views)
    regions = [region for region in run.regions if patients.owners[region.name] in wanted]
    results = run.work(extractor, [Extractor.select, Extractor.embed], regions)
    usable = [tiles for tiles in results if not tiles.error]
    if not usable:
        raise InputError(f"None of the {len(results)} inputs can be used. {results[0].region.name}: {results[0].error}")
    _refuse_odd_widths(usable)

    def agrees(predictors: Sequence[Predictor]) -> bool:
        largest = sorted((tiles for tiles in usable if tiles.has_pixels), key=lambda tiles: -len(tiles.kept))
        runner = extractor.encoder() if largest else None
        if not isinstance(runner, Runner) or runner.precision == "fp32":
            return True
        exact = run.extractor(recipe, fp32=True).encoder()
        run.record.networks[runner.network.name] = str(runner)
        for tiles in largest[:CHECKED_REGIONS]:
            reference = extractor.encode(tiles, tiles.kept[:CHECKED_TILES], exact)["features"].astype(np.float32)
            tiles.close()
            features = tiles.features()[:CHECKED_TILES].astype(np.float32)
            if reason := disagreement(features, reference, lambda *pair: score_shift(predictors, *pair)):
                run.record.note(f"On the training tiles {runner.precision} {reason}, so this model runs in fp32.")
                return False
        return True

    return patients.bags(results), agrees


def labelled_patients(
    patients: Patients, targets: Sequence[str], use: Sequence[str] = ()
) -> tuple[pd.DataFrame, dict[str, LabelCoding]]:
    """The labels of the patients who have an image and at least one label."""
    assert patients.table
    if not targets:
        raise InputError("Name the column to predict with --target.")
    if clashing := [target for target in targets if target.removesuffix("_image") in set(targets) - {target}]:
        raise InputError(f"The columns of {listing(clashing)} would clash with another target's. Rename it.")
    read = {target: patients.labels(target) for target in targets}
    labels = pd.DataFrame({target: values for target, (values, _) in read.items()})
    headers = {patients.table.header(target) for target in targets}
    if leaks := [name for name in use if patients.table.has(name) and patients.table.header(name) in headers]:
        raise InputError(f"{listing(leaks)} is both a target and an input. Leave it out of --use.")
    for target in targets:
        require_both_classes(target, labels[target].to_numpy())
    if unlabelled := labels.index[labels.isna().all(axis=1)].tolist():
        patients.record.note(f"Left out {counted(len(unlabelled), 'patient')} with no label: {listing(unlabelled)}.")
        patients.record.unmatched["without_label"] = unlabelled
    return labels.dropna(how="all"), {target: coding for target, (_, coding) in read.items()}


def audited_columns(patients: Patients, asked: Sequence[str], names: Sequence[str]) -> pd.DataFrame:
    """The --bias columns, and any that name a site, scanner, batch or glass."""
    assert patients.table
    columns = [patients.column(name, names) for name in asked]
    found = [header for header in patients.table.columns if names_a_place(header)]
    if not found and any(map(tcga_patient, names)):
        found = ["site"]
    for header in found:
        try:
            columns.append(patients.column(header, names))
        except InputError:  # a patient's slides may come from several scanners, and nobody asked for this column
            patients.record.note(f"Column {header!r} differs between a patient's rows, so it wasn't audited.")
    return pd.DataFrame({str(column.name): column for column in columns}, index=list(names))


def _refuse_odd_widths(usable: Sequence[RegionTiles]) -> None:
    widths = [tiles.features().shape[1] for tiles in usable]
    ((usual, _),) = Counter(widths).most_common(1)
    for tiles, width in zip(usable, widths, strict=True):
        if width != usual:
            tiles.error = RegionError(f"{width} features a tile, where the others have {usual}", "Use one encoder")
