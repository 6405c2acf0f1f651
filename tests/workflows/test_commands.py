"""The commands, with the real networks."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest
from made_up import command, save_svs, save_tiff, section

import histomsi
from histomsi.errors import InputError

EMBED = ["--encoder", "dinov2-small-mid", "--keep", "all"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    finished = command("demo", "-o", folder)
    assert finished.returncode == 0, finished.stderr
    return folder


def test_the_demo_learns_its_signal_and_says_that_it_is_synthetic(demo):
    assert json.loads((demo / "training/metrics.json").read_text())["msi"]["auroc"]["value"] > 0.85
    predictions = pd.read_csv(demo / "predictions.csv")
    assert predictions["status"].eq("ok").all()
    assert not predictions["in_training"].any()
    assert (predictions["msi_low"] < predictions["msi_score"]).all()
    assert (predictions["msi_score"] < predictions["msi_high"]).all()
    for report in (demo / "report.html", demo / "training/report.html"):
        assert "Everything here is synthetic" in report.read_text()
        assert "http" not in report.read_text().replace("http-equiv", "").split("base64,")[0]


def test_bad_slides_are_named_while_the_others_finish(demo, tmp_path):
    slides = tmp_path / "slides"
    save_svs(slides / "<img src=x>é.svs", section())
    save_tiff(slides / "blank.tif", np.full((900, 900, 3), 243, np.uint8))
    save_tiff(slides / "unscaled.tif", section(), mpp=None)
    (slides / "junk.svs").write_text("not a slide")
    finished = command(
        "predict", slides, "--model", demo / "training", "-o", tmp_path / "out", PYTHONIOENCODING="ascii"
    )
    assert finished.returncode == 3
    assert "Traceback" not in finished.stderr
    assert "Skipped unscaled: no scale in the file. Give the scanner's" in finished.stderr
    predictions = pd.read_csv(tmp_path / "out/predictions.csv")
    assert predictions["msi_score"].notna().tolist() == [True, False, False, False]
    assert [status.split(":")[0] for status in predictions["status"]] == [
        "ok",
        "no tissue",
        "unreadable file",
        "no scale in the file",
    ]
    assert len(json.loads((tmp_path / "out/run.json").read_text())["skipped"]) == 3
    assert "<img src=x>" not in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "absent.svs"], "no file or folder"),
        (["predict", ".", "--model", "absent"], "no model file"),
        (["embed", ".", "--encoder", "vgg"], "no encoder"),
        (["tile", ".", "--mpp", "0"], "--mpp must be"),
        (["tile", ".", "--stain", "reinhard"], "stain can't be"),
        (["train", ".", "--clinical", "x", "--target", "msi", "--set", "views"], "KEY=VALUE"),
        (["evaluate", "x.csv", "--prevalence", "a lot"], "takes a number"),
    ],
)
def test_a_users_mistake_is_one_message(tmp_path, arguments, message):
    finished = command(*arguments, "-o", tmp_path)
    assert finished.returncode == 2
    assert message in finished.stderr
    assert len(finished.stderr.splitlines()) == 1


def test_help_and_a_prepared_predict_load_no_torch(demo, tmp_path):
    def imported(*arguments):
        lines = command(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
        return {line.split("|")[-1].strip() for line in lines}

    assert not {"torch", "openvino", "pandas", "numpy"} & imported("--help")
    modules = imported(
        "predict", demo / "synthetic-cohort/new/synthetic-37.tiff", "--model", demo / "training", "-o", tmp_path
    )
    assert "openvino" in modules
    assert not {"torch", "sklearn", "matplotlib", "openvino_telemetry.main"} & modules


def test_a_score_is_the_same_from_the_slide_its_tiles_or_its_features_and_in_any_company(demo, tmp_path):
    slide, model = demo / "synthetic-cohort/new/synthetic-38.tiff", demo / "training"
    histomsi.tile(slide, tmp_path / "tiles", keep="all", field_um=[256, 300])
    histomsi.tile(slide, tmp_path / "stained", keep="all", stain="macenko")
    histomsi.embed(tmp_path / "tiles", tmp_path / "features", encoder="dinov2-small-mid", keep="all", precision="fp32")
    together = histomsi.predict(slide.parent, tmp_path / "all", model=model, explain=0, precision="fp32").predictions
    expected = together["msi_score"][1]
    for source in (slide, tmp_path / "tiles", tmp_path / "stained", tmp_path / "features"):
        alone = histomsi.predict(
            source, tmp_path / "out", model=model, explain=0, precision="fp32", workers=1
        ).predictions
        assert (alone["patient"][0], alone["msi_score"][0]) == ("synthetic-38", pytest.approx(expected, abs=1e-6))
    fastest = pd.read_csv(demo / "predictions.csv")["msi_image_score"]
    assert np.abs(fastest - together["msi_score"]).max() < 0.02


def test_features_are_in_stamps_layout_and_the_wrong_ones_are_refused(demo, tmp_path):
    slide = save_tiff(tmp_path / "H.20.7.tif", section())
    assert command("embed", slide, *EMBED, "--stain", "none", "-o", tmp_path / "f").returncode == 0
    with h5py.File(tmp_path / "f/H.20.7.h5") as file:
        assert (file["feats"].shape, file["feats"].dtype, file["coords"].dtype) == ((12, 1536), "float16", "float32")
        assert sorted(file["coords"][()].round().tolist()) == [
            [256 * x, 256 * y] for x in (1, 2, 3, 4) for y in (1, 2, 3)
        ]
        assert (file.attrs["unit"], file.attrs["tile_size_um"], file.attrs["tile_size_px"]) == ("um", 256, 224)

    def status(**options):
        return histomsi.predict(tmp_path / "f", tempfile.mkdtemp(dir=tmp_path), **options).predictions["status"][0]

    assert "--stain none" in status(model=demo / "training")
    assert status(stain="none") == "features without tissue classes"
    with h5py.File(tmp_path / "f/H.20.7.h5", "r+") as file:
        file["feats"][3] = np.nan
    assert "finite" in status(stain="none")
    (tmp_path / "f/H.20.7.h5").write_bytes((tmp_path / "f/H.20.7.h5").read_bytes()[:3000])
    assert "truncated" in status()


def test_slides_join_their_patients_through_a_table(demo, tmp_path):
    table = pd.DataFrame({"Patient": ["007", "007", "7"], "Filename": [f"synthetic-{n}.tiff" for n in (37, 38, 39)]})
    options = {"model": demo / "training", "store": demo / "store"}
    result = histomsi.predict(demo / "synthetic-cohort/new", tmp_path, slide_table=table, explain=0, **options)
    assert result.predictions["patient"].tolist() == ["007", "7", "synthetic-40", "synthetic-41", "synthetic-42"]
    assert result.predictions["n_tiles"][0] == result.regions["n_tiles"][:2].sum()
    assert (
        result.regions["msi_score"][:2].min()
        < result.predictions["msi_score"][0]
        < result.regions["msi_score"][:2].max()
    )
    with pytest.raises(InputError, match="No patient is in both"):
        histomsi.predict(demo / "synthetic-cohort/new", tmp_path, clinical=table[["Patient"]], **options)


def test_a_renamed_training_slide_is_recognised(demo, tmp_path):
    (tmp_path / "new.tiff").write_bytes((demo / "synthetic-cohort/training/synthetic-05.tiff").read_bytes())
    result = histomsi.predict(tmp_path / "new.tiff", tmp_path / "out", model=demo / "training")
    assert result.predictions["in_training"].tolist() == [1]
    assert "trained on" in result.report.read_text()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_killed_run_resumes_with_what_it_had_finished(demo, tmp_path, how):
    slide = save_tiff(tmp_path / "a.tif", np.tile(section(4, 4, margin=0), (3, 4, 1)))
    arguments = ["embed", slide, *EMBED, "--workers", "1", "-o", tmp_path / "out"]
    heeded = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    line = [sys.executable, "-m", "histomsi", *arguments]
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=heeded)
    while process.poll() is None and not list(tmp_path.glob("out/store/*/features-*")):
        time.sleep(0.01)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1]
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/store/*/features-*")}
    assert 0 < len(finished) < 6
    assert not (tmp_path / "out/a.h5").exists()
    assert command(*arguments).returncode == 0
    assert all(path.stat().st_mtime_ns == written for path, written in finished.items())
    with h5py.File(tmp_path / "out/a.h5") as file:
        assert len(np.unique(file["coords"], axis=0)) == len(file["feats"]) == 192


def test_evaluate_gives_trains_own_figures(demo, tmp_path):
    assert command("evaluate", demo / "training/predictions.csv", "-o", tmp_path).returncode == 0
    ours, trains = (
        json.loads((folder / "metrics.json").read_text())["msi"] for folder in (tmp_path, demo / "training")
    )
    assert [ours[name] for name in ("auroc", "sensitivity", "ppv")] == [
        trains[name] for name in ("auroc", "sensitivity", "ppv")
    ]
