"""Scans and maps as input to the slide commands."""

import json

import numpy as np
import pandas as pd
import pytest
from made_up import command
from made_up_arrays import draw, lay_out
from PIL import Image

import histomsi
from histomsi.errors import InputError
from histomsi.slides.synthetic import MPP, draw_tissue, write_slide
from histomsi.slides.tissue import TISSUE_CLASSES, require_tumour, tissue_by_area
from histomsi.slides.tma.core_tiles import CoreTiles, OpenScans, Scan
from histomsi.workflows.patients import Patients
from histomsi.workflows.record import RunRecord
from histomsi.workflows.slide_run import SlideRun
from histomsi.workflows.training_columns import audited_columns

MAPS = {
    "a": [["", "P1", "P1", "P2"], ["P2", "P3", "liver", "P4"], ["P5", "P1 (N)", "P6", "P6"]],
    "b": [["", "P4", "P7"], ["P7", "P8", "P8"]],
}
PLAIN = {"keep": "all", "stain": "none"}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Two glasses of 0.5 mm cores. P2 has lost one core and P3 its only one; P4 is on both glasses."""
    folder, rng = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0)
    (folder / "maps").mkdir()
    tissue = draw_tissue(900, 900, 800, rng)

    def core(row, column, side):
        return tissue[110 * row :, 110 * column :][:side, :side]

    for name, ids in MAPS.items():
        absent = [(0, 3), (1, 1)] if name == "a" else []
        array = lay_out(np.array(ids, object), rng, absent=absent, diameter=500 / MPP, margin=0.8, turns=2, tilt=4)
        write_slide(folder / "scans" / f"{name}.tiff", draw(array, rng, tissue=core))
        array.write_map(folder / "maps" / f"{name}.csv")
    return folder


def test_a_tile_shows_only_its_own_core(tmp_path):
    own, neighbour, glass = (200, 110, 180), (120, 60, 170), (240, 238, 236)
    circles = np.array([(1300, 1200, 1000), (3300, 1200, 1000)], float)
    image = np.full((2400, 4500, 3), glass, np.uint8)
    y, x = np.ogrid[:2400, :4500]
    for (left, top, radius), colour in zip(circles, (own, neighbour), strict=True):
        image[(x - left) ** 2 + (y - top) ** 2 < radius**2] = colour
    write_slide(tmp_path / "scan.tiff", image, 0.5)
    source = CoreTiles(Scan(tmp_path / "scan.tiff", "", None, glass, circles, OpenScans(None)), 0)
    layouts = {field: source.survey(field) for field in (75, 150, 256, 300, 600, 1200)}
    for field, layout in layouts.items():
        nearest = int(layout.corners[:, 0].argmax())
        assert source.tile(layout, nearest)[..., 0].min() > 140
        assert len(layout) == pytest.approx(np.pi * 500**2 / field**2, rel=0.2, abs=2) and len(layout) >= 1
    assert layouts[1200].corners.tolist() == [[50, 0]]

    # The tumour is in the core's left half, and each field has a grid of its own.
    classified = layouts[256]
    tissue = np.eye(9)[np.where(classified.corners[:, 0] < 600, *map(TISSUE_CLASSES.index, ("TUM", "STR")))]
    finer = layouts[150]
    is_tumour = tissue_by_area(finer, classified, tissue)[:, TISSUE_CLASSES.index("TUM")] > 0.9
    assert is_tumour[np.abs(finer.corners + 75 - (450, 600)).max(axis=1) < 100].all()
    assert not is_tumour[finer.corners[:, 0] > 650].any()
    require_tumour(classified, tissue, np.flatnonzero(tissue[:, -1])[:1], 10)
    with pytest.raises(histomsi.HistomsiError, match="no tumour in the core"):
        require_tumour(classified, tissue, np.flatnonzero(tissue[:, -1] == 0), 10)


def test_cores_are_scored_with_their_patients(cohort, tmp_path):
    options = {"map": cohort / "maps", "origin": "bottom-right", "keep": "all", "store": cohort / "store"}
    result = histomsi.predict(cohort / "scans", tmp_path, precision="fp32", explain=0, **options)
    statuses = result.predictions.set_index("patient")["status"].to_dict()
    assert statuses == {f"P{number}": "core missing" if number == 3 else "ok" for number in range(1, 9)}
    regions = result.regions.groupby("patient")["region"].agg(sorted)
    assert regions["P1"] == ["a_A-2", "a_A-3"] and regions["P4"] == ["a_B-4", "b_A-2"]
    assert [entry.name for entry in result.record.skipped] == ["a_B-2"]
    cores = pd.read_csv(tmp_path / "cores.csv").query("glass == 'b'")
    tiles = json.loads((tmp_path / "b_tiles.geojson").read_text())["features"]
    middles = np.array([np.mean(tile["geometry"]["coordinates"][0][:4], axis=0) for tile in tiles])
    nearest = np.linalg.norm(middles[:, None] - cores[["x", "y"]].to_numpy(), axis=2)
    assert set(nearest.argmin(axis=1)) == set(range(5)) and nearest.min(axis=1).max() < 250 / MPP


def test_a_scan_with_no_map_is_not_one_patient(cohort, tmp_path):
    result = histomsi.tile(cohort / "scans", tmp_path, map=cohort / "maps" / "b.csv", origin="BR", **PLAIN)
    assert "looks like a tissue microarray" in result.regions.set_index("region").loc["a", "status"]
    assert (result.regions["status"] == "ok").sum() == 5


def test_a_scan_in_doubt_gets_a_picture_and_no_scores(cohort, tmp_path):
    origins = ["--origin", "a=bottom-right", "--origin", "b=top-left"]
    quick = ["--keep", "all", "--explain", "0", "--precision", "fp32", "--store", cohort / "store"]
    done = command("predict", cohort / "scans", "--map", cohort / "maps", *origins, *quick, "-o", tmp_path)
    assert done.returncode == 3 and done.stderr.count("Skipped b") == 1 and "b_cores.png" in done.stderr
    assert Image.open(tmp_path / "previews" / "b_cores.png").width >= 900
    predictions = pd.read_csv(tmp_path / "predictions.csv", index_col="patient")
    assert predictions.loc[["P7", "P8"], "msi_score"].isna().all() and predictions.loc["P4", "status"] == "ok"
    with pytest.raises(InputError, match="the grid disagrees"):
        histomsi.tile(cohort / "scans" / "b.tiff", tmp_path / "tiles", map=cohort / "maps", origin="TL")


def test_cut_cores_keep_their_patients_and_glasses(cohort, tmp_path):
    for name in MAPS:
        histomsi.tile(cohort / "scans" / f"{name}.tiff", tmp_path, map=cohort / "maps", origin="BR", **PLAIN)
    record = RunRecord("train", {}, [])
    run = SlideRun(tmp_path, tmp_path / "out", {}, record)
    patients = Patients.join(
        run.regions, pd.DataFrame({"patient": [f"P{n}" for n in range(1, 9)], "msi": 1}), {}, record
    )
    assert patients.owners["b_A-2"] == patients.owners["a_B-4"] == "P4"
    assert patients.column("Glass", ["P1", "P4", "P7"]).tolist() == ["a", "a + b", "b"]
    assert audited_columns(patients, [], ["P1", "P7"]).to_dict("list") == {"glass": ["a", "b"]}
    assert patients.grouping("glass", ["P1", "P4", "P7"]).nunique() == 1


def test_tiles_of_another_reading_are_not_relabelled(cohort, tmp_path):
    (tmp_path / "full.csv").write_text("Q1,Q2,Q3\nQ4,Q5,Q6\n")
    options = {"map": tmp_path / "full.csv", **PLAIN}
    histomsi.tile(cohort / "scans" / "b.tiff", tmp_path / "out", origin="BR", **options)
    with pytest.raises(InputError, match="other cores had those names"):
        histomsi.tile(cohort / "scans" / "b.tiff", tmp_path / "out", origin="TL", **options)
