"""Training and predicting on other tools' features, and with encoders whose weights can change."""

import shutil

import h5py
import numpy as np
import other_tools as tools
import pandas as pd
import pytest
from made_up import feature_cohort, save_tiff, section
from PIL import Image

import histomsi
from histomsi.errors import InputError
from histomsi.slides.synthetic import probe_tiles

QUICK = {"inner_folds": 2, "inner_repeats": 1, "shrinkage": 1}


def save_cohort(save, folder, patients, seed):
    """Two slides a patient, and the tables that the tool's users have."""
    bags, clinical = feature_cohort(patients, signal=4, seed=seed)
    slides = [(patient, f"S.{seed}.{index}{part}") for index, patient in enumerate(bags) for part in "ab"]
    for patient, name in slides:
        save(folder, name, bags[patient][:4] if name.endswith("a") else bags[patient][4:])
    table = pd.DataFrame(slides, columns=["case_id", "slide_id"])
    if "stamp" in save.__name__:
        listed = pd.DataFrame({"PATIENT": table["case_id"], "FILENAME": table["slide_id"] + ".h5"})
        return {"clinical": clinical.rename(columns={"patient": "PATIENT"}), "slide_table": listed}
    return {"clinical": table.assign(msi=table["case_id"].map(clinical.set_index("patient")["msi"]))}


def statuses(inputs, out, model):
    return histomsi.predict(inputs, out, model=model).regions.set_index("region")["status"].to_dict()


@pytest.mark.parametrize(
    ("save", "encoder", "field_um"),
    [
        (tools.stamp, "stamp:virchow2", 256),
        (tools.stamp_1, "stamp:mahmood-uni-56ef09b4+macenko", 256),
        (tools.trident, "trident:uni_v1", 128),
        (tools.trident_pt, "trident:uni_v1", 128),
        (tools.clam, "clam:unnamed", 256),
        (tools.npy, "npy:unnamed", 256),
    ],
)
def test_a_model_learns_from_a_tools_folder_and_scores_another(tmp_path, save, encoder, field_um):
    old, new = save_cohort(save, tmp_path / "old", 24, 0), save_cohort(save, tmp_path / "new", 9, 1)
    trained = histomsi.train(tmp_path / "old", tmp_path / "model", target="msi", folds=0, settings=QUICK, **old)
    recipe = trained.model.card.recipe
    assert (recipe.encoder, recipe.field_um, trained.record.skipped) == (encoder, (field_um,), [])
    scored = histomsi.predict(tmp_path / "new", tmp_path / "scores", model=tmp_path / "model", **new)
    assert scored.predictions[["status", "n_tiles", "in_training"]].to_numpy().tolist() == [["ok", 8, 0]] * 9
    assert scored.evaluation.metrics["msi"]["auroc"].value > 0.9


def test_another_encoder_scale_or_pooling_gets_no_score(tmp_path):
    tables = save_cohort(tools.stamp, tmp_path / "old", 24, 0)
    model = histomsi.train(tmp_path / "old", tmp_path / "model", target="msi", folds=0, settings=QUICK, **tables).model
    (values,), new = feature_cohort(1, seed=5)[0].values(), tmp_path / "new"
    tools.stamp(new, "alike", values)
    tools.stamp(new, "encoder", values, "uni2")
    tools.stamp(new, "field", values, tile_size_um=128)
    tools.stamp(new, "pixels", values, tile_size_px=448)
    tools.stamp(new, "pooled", values[:1], encoder="prism", feat_type="slide")
    tools.stamp(new, "width", np.hstack([values, values]))
    tools.trident(new, "tool", values, "virchow2", magnification=10)
    save_tiff(new / "slide.tif", section())
    assert statuses(new, tmp_path / "scores", model) == {
        "alike": "ok",
        "encoder": "features from stamp:uni2",
        "field": "features of 128 µm tiles, where 256 µm are needed",
        "pixels": "features from stamp:virchow2@448px",
        "pooled": "features from stamp:virchow2+prism+slide",
        "slide": "pixels, but the model was trained on features that histomsi didn't make",
        "tool": "features from trident:virchow2",
        "width": "32 features a tile, where the model has 16",
    }
    as_wide = tools.npy(tmp_path, "uni2", np.ones((9, 1536)))
    assert statuses(as_wide, tmp_path / "starter", None) == {"uni2": "features from npy:unnamed"}


def test_a_model_keeps_to_the_weights_of_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, tile in enumerate(probe_tiles()):
        (folder := tmp_path / f"tiles/P{index // 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(tile).save(folder / f"{index}.png")
    clinical = pd.DataFrame({"patient": [f"P{index}" for index in range(16)], "msi": ["MSI", "MSS"] * 8})
    options = {"clinical": clinical, "target": "msi", "folds": 0, "precision": "fp32"}

    tools.save_timm(tmp_path / "mine")
    histomsi.embed("tiles", "features", encoder="mine", precision="fp32")
    with h5py.File("features/P0.h5") as file:
        assert '"precision": "fp32"' in file["histomsi"].attrs["header"]
        assert (file["feats"].dtype, file["coords"].dtype, file["coords"].shape) == ("f2", "f4", (2, 2))
        assert (file.attrs["unit"], file.attrs["tile_size_um"], file.attrs["feat_type"]) == ("um", 256, "tile")
    of_tiles = histomsi.train("tiles", "a", settings=QUICK | {"encoder": "./mine", "views": 0}, **options).model
    assert of_tiles.card.recipe.encoder == str(tmp_path / "mine")

    tools.save_timm(tmp_path / "mine", seed=1)
    with pytest.raises(InputError, match="aren't the ones"):
        histomsi.predict("tiles/P0", "scores", model="a")
    histomsi.embed("tiles/P0", "features", encoder="mine", precision="fp32")

    shutil.rmtree("mine")  # features need no weights
    of_features = histomsi.train("features", "b", settings=QUICK, **options)
    assert of_features.model.card.encoder_identity == of_tiles.card.encoder_identity
    assert [entry.name for entry in of_features.record.skipped] == ["P0"]
    found = statuses(["features/P0.h5", "features/P1.h5"], "scores", "a")
    assert (found["P0"].startswith("features from other weights"), found["P1"]) == (True, "ok")
