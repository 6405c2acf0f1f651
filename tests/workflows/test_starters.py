"""The shipped models on real tissue. They have seen it, so these check the pipeline, not their accuracy."""

import numpy as np
import pytest
from made_up import GLASS, save_tiff

import histomsi
from histomsi.slides.stain import DENSITY, REFERENCE
from histomsi.slides.tile_folders import read_image


def mosaic(paths, side):
    images = [read_image(paths[index % len(paths)]) for index in range(side * side)]
    rows = [np.hstack(images[start : start + side]) for start in range(0, len(images), side)]
    return np.pad(np.vstack(rows), [(90,), (150,), (0,)], constant_values=GLASS)


def test_only_colorectal_tumour_in_he_gets_a_score(shared_data, tmp_path):
    for tissue in ("NORM", "STR", "MUS", "TUM"):
        save_tiff(tmp_path / f"in/{tissue}.tif", mosaic(sorted(shared_data.glob(f"tissue/[cn]*/{tissue}/*")), 11), 0.5)
    tumour = mosaic(sorted(shared_data.glob("tcga/tiles/*/*"))[::99], 5)
    amounts = (DENSITY[tumour] @ np.linalg.pinv(REFERENCE.vectors)).clip(0)
    dab = 255 * np.exp(-amounts @ np.array([[0.65, 0.70, 0.29], [0.27, 0.57, 0.78]]))
    save_tiff(tmp_path / "in/DAB.tif", dab.astype(np.uint8))
    inputs = [tmp_path / "in", shared_data / "slides/CMU-1-Small-Region.svs"]
    result = histomsi.predict(inputs, tmp_path / "out", explain=0)
    assert {row.patient: row.status.split(":")[0] for row in result.predictions.itertuples()} == {
        **dict.fromkeys(["CMU-1-Small-Region", "MUS", "NORM", "STR"], "too little tumour"),
        "DAB": "not H&E",
        "TUM": "ok",
    }
    assert "not validated" in result.report.read_text()
    assert [path.name for path in (tmp_path / "out").glob("*.geojson")] == ["TUM.geojson"]

    histomsi.embed(inputs, tmp_path / "features", encoder="dinov2-small-mid", store=tmp_path / "out/store")
    again = histomsi.predict(tmp_path / "features", tmp_path / "again").predictions
    assert again["status"].tolist() == result.predictions["status"].tolist()
    assert again["msi_score"].max() == pytest.approx(result.predictions["msi_score"].max(), abs=1e-5)


def test_training_patients_are_flagged_and_stay_out_of_the_metrics(shared_data, tmp_path):
    folders = sorted(shared_data.glob("tcga/tiles/*"))[:12]
    options = {"clinical": shared_data / "tcga/clinical.csv"}
    result = histomsi.predict(folders, tmp_path, explain=0, **options)
    table = result.predictions
    assert table["in_training"].all()
    assert table["n_tiles"].tolist() == [len(list(folder.iterdir())) for folder in folders]
    assert table["msi_label"].nunique() == 2
    assert not (tmp_path / "metrics.json").exists()
    exact = histomsi.predict(folders, tmp_path, explain=0, precision="fp32", **options).predictions
    assert np.abs(exact["msi_score"] - table["msi_score"]).max() < 0.02
