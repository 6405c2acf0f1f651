import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from made_up import save_tiff, tile_cohort
from sklearn.metrics import classification_report

import histomsi
from histomsi.analysis.tissue_metrics import tissue_metrics
from histomsi.errors import InputError
from histomsi.methods.model import Model
from histomsi.networks.tissue_classifier import TissueClassifier
from histomsi.slides.synthetic import MPP, draw_tissue

CROWDING = {"01_Tumor": 50, "LYM": 6000}


def class_folders(folder, count, seed):
    rng = np.random.default_rng(seed)
    for name, lymphocytes in CROWDING.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            cv2.imwrite(str(folder / name / f"{number}.png"), draw_tissue(224, 224, lymphocytes, rng)[..., ::-1])
    return folder


def test_a_trained_classifier_filters_slides_and_starts_a_patient_model(tmp_path):
    learned, tested = class_folders(tmp_path / "learn", 5, 0), class_folders(tmp_path / "test", 3, 1)
    shutil.copy(learned / "LYM/0.png", tested / "LYM/copy.png")
    settings = {"depth": "tuned", "encoder": "resnet18", "min_steps": 6, "batch_tiles": 8, "views": 0}
    result = histomsi.train_filter(learned, tmp_path / "m2", test=tested, mpp=MPP, settings=settings, precision="fp32")
    assert result.confusion.to_dict("index") == {"LYM": {"LYM": 3, "TUM": 0}, "TUM": {"LYM": 0, "TUM": 3}}
    assert json.loads((tmp_path / "m2/metrics.json").read_text())["TUM"]["sensitivity"]["value"] == 1

    tiles, table = tile_cohort(tmp_path / "tiles", 6, 1)
    start = {"encoder": str(result.model), "views": 0, "min_tiles": 1}
    options = {"target": "msi", "folds": 0, "filter": tmp_path / "m2", "precision": "fp32", "stain": "none"}
    training = histomsi.train(tiles, tmp_path / "run", clinical=table, settings=start, **options)
    tuned = TissueClassifier.load(result.model).tuned
    assert all(np.array_equal(training.model.tunings[0][name], tuned[name]) for name in tuned)

    shutil.rmtree(tmp_path / "m2")
    rng = np.random.default_rng(2)
    halves = np.hstack([draw_tissue(448, 448, lymphocytes, rng) for lymphocytes in CROWDING.values()])
    slide = save_tiff(tmp_path / "a.tiff", np.pad(halves, [(224,), (224,), (0,)], constant_values=243))
    model = Model.load(tmp_path / "run")
    trusting = replace(model, familiar=replace(model.familiar, limit=np.inf))  # six tiles make nothing familiar
    histomsi.predict(slide, tmp_path / "new", model=trusting, precision="fp32", explain=0)
    drawn = json.loads((tmp_path / "new/a.geojson").read_text())["features"]
    assert sorted(feature["geometry"]["coordinates"][0][0][0] for feature in drawn) == [224, 224, 448, 448]


def test_the_metrics_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=200)
    probabilities = rng.random((200, 3)) + 0.5 * np.eye(3)[truth]
    ours = tissue_metrics("abc", truth, probabilities)
    theirs = classification_report(truth, probabilities.argmax(axis=1), target_names=list("abc"), output_dict=True)
    assert ours["all"]["accuracy"].value == theirs["accuracy"]
    for name in "abc":
        assert (ours[name]["sensitivity"].value, ours[name]["ppv"].value) == (
            theirs[name]["recall"],
            theirs[name]["precision"],
        )


def test_folders_that_cant_make_a_filter_are_refused(tmp_path):
    folder = class_folders(tmp_path / "learn", 2, 0)
    with pytest.raises(InputError, match="a folder of tiles for each class"):
        histomsi.train_filter(folder / "LYM", tmp_path / "out")
    (folder / "01_Tumor").rename(folder / "stroma")
    with pytest.raises(InputError, match="needs tumour"):
        histomsi.train_filter(folder, tmp_path / "out")
