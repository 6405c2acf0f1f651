"""Files written by earlier releases. They are never made again: each must keep opening, with the same result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import histomsi
from histomsi.arrays import Arrays
from histomsi.networks.tissue_models import find_tissue_model

V1, V2 = Path(__file__).with_name("v1"), Path(__file__).with_name("v2")


def test_a_format_1_model_gives_its_scores(tmp_path):
    stored = Arrays.load(V1 / "bags.safetensors")
    expected = pd.read_csv(V1 / "expected.csv")
    result = histomsi.predict(
        stored.arrays, tmp_path, model=V1 / "model.safetensors", clinical=expected[["patient", "age"]]
    )
    for column in ("msi_score", "msi_low", "msi_high", "msi_image_score", "msi_call", "in_training"):
        assert np.allclose(result.predictions[column].astype(float), expected[column], atol=1e-5)


@pytest.mark.parametrize("source", ["tiles", "synthetic.h5"])
def test_format_1_tiles_and_features_open(tmp_path, source):
    result = histomsi.predict(V1 / source, tmp_path, keep="all")
    assert result.predictions[["patient", "status", "n_tiles"]].to_numpy().tolist() == [["synthetic", "ok", 1]]
    assert result.regions["tissue_mm2"][0] == 0.064


@pytest.mark.parametrize("name", ["xdeep", "vote", "idars", "trees"])
def test_each_format_2_model_gives_its_scores(tmp_path, name):
    bags, ages = Arrays.load(V1 / "bags.safetensors").arrays, pd.read_csv(V1 / "expected.csv")[["patient", "age"]]
    result = histomsi.predict(bags, tmp_path, model=V2 / f"{name}.safetensors", clinical=ages)
    expected, columns = pd.read_csv(V2 / "expected.csv").query("model == @name"), ["msi_score", "msi_low", "msi_high"]
    assert np.allclose(result.predictions[columns], expected[columns], atol=1e-4, equal_nan=True)


def test_a_format_2_tissue_classifier_opens():
    model = find_tissue_model(str(V2 / "filter.safetensors"))
    assert (model.identity, model.classes, model.field_um) == ("dc9b96e3d253bad26584", ("STR", "TUM"), 112)
