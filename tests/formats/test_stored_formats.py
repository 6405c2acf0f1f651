"""Files written by earlier releases. They are never made again: each must keep opening, with the same result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import histomsi
from histomsi.arrays import Arrays

V1 = Path(__file__).with_name("v1")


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
