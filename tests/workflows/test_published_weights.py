"""The published weights can't be fetched in a test, so these use random ones, laid out as theirs are."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from made_up import save_tiff, section
from safetensors.torch import save_file

import histomsi
from histomsi.arrays import Arrays
from histomsi.errors import InputError
from histomsi.networks.tissue_models import find_tissue_model
from histomsi.slides.synthetic import MPP, probe_tiles
from histomsi.slides.tissue import TISSUE_NAMES, tissue_class


class AsTIAToolbox(torch.nn.Module):
    def __init__(self, architecture, classes):
        super().__init__()
        self.feat_extract = torch.nn.Sequential(*list(torchvision.models.get_model(architecture).children())[:-2])
        self.classifier = torch.nn.Linear(512, classes)

    def forward(self, pixels):
        return self.classifier(self.feat_extract(pixels).mean(dim=(2, 3))).softmax(dim=1)

    @staticmethod
    def preproc(tile):
        return (torch.from_numpy(tile) / 255 - 0.5) / 0.1


def real_idars(architecture, classes):
    return pytest.importorskip("tiatoolbox.models", reason="TIAToolbox isn't installed").IDaRS(architecture, classes)


def always(path, architecture, classes, output):
    network = AsTIAToolbox(architecture, classes)
    torch.nn.init.zeros_(network.classifier.weight)
    network.classifier.bias.data = 9 * torch.eye(classes)[output]
    torch.save(network.state_dict(), path)
    return path


@pytest.mark.parametrize("build", [AsTIAToolbox, real_idars])
def test_scores_equal_tiatoolboxs_and_can_be_calibrated(tmp_path, build):
    torch.manual_seed(0)
    network, tiles = build("resnet34", 2), probe_tiles()[:12]
    pixels = torch.stack([network.preproc(tile) for tile in tiles]).permute(0, 3, 1, 2)
    with torch.no_grad():
        for module in network.modules():
            module.momentum = 1  # so that random weights still give varied scores
        network.train()(pixels)
        network.classifier.weight *= 10
        network.classifier.bias -= network.eval()(pixels).log().median(dim=0).values
        expected = network.eval()(pixels)[:, 1].numpy()
    torch.save(weights := network.state_dict(), file := tmp_path / "resnet34-idars-msi.pth")
    names = [f"p{number:02d}" for number in range(10)] + ["TCGA-AA-0001"] * 2
    for number, (name, tile) in enumerate(zip(names, tiles, strict=True)):
        (tmp_path / "tiles" / name).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "tiles" / name / f"{number}.png"), tile[..., ::-1])
    options = {"precision": "fp32", "explain": 0}
    scores = histomsi.predict(tmp_path / "tiles", tmp_path / "out", model=file, **options).predictions.set_index(
        "patient"
    )
    assert np.ptp(expected) > 0.2
    assert np.abs(scores["msi_score"] - pd.Series(expected).groupby(names).mean()).max() < 1e-4
    assert scores.index[scores["in_training"] == 1].tolist() == ["TCGA-AA-0001"]

    table = pd.DataFrame(
        {"patient": names[:10], "msi": np.where(expected[:10] > np.median(expected[:10]), "MSI", "MSS")}
    )
    histomsi.calibrate(tmp_path / "out", tmp_path / "local", clinical=table, model=f"resnet34-idars-msi@{file}")
    again = histomsi.predict(tmp_path / "tiles", tmp_path / "out", model=tmp_path / "local", **options).predictions
    assert again["msi_score"].rank().tolist() == scores["msi_score"].rank().tolist()
    torch.save(weights | {"classifier.bias": torch.ones(2)}, file)
    with pytest.raises(InputError, match="has changed since"):
        histomsi.predict(tmp_path / "tiles", tmp_path / "out", model=tmp_path / "local")


def test_each_filter_has_its_own_scale_and_class_order(tmp_path):
    slide = save_tiff(tmp_path / "a.tiff", cv2.resize(section(2, 2), None, fx=2, fy=2), MPP / 2)

    def classes(file):
        (folder,) = histomsi.tile(slide, tmp_path / file.stem, filter=file, precision="fp32").regions["path"]
        return [list(TISSUE_NAMES)[row.argmax()] for row in Arrays.load(folder / "tiles.safetensors")["tissue"]]

    assert classes(always(tmp_path / "resnet18-kather100k.pth", "resnet18", 9, 1)) == ["NORM"] * 4
    assert classes(always(tmp_path / "resnet18-idars-tumour.pth", "resnet18", 2, 0)) == ["OTHER"] * 4
    kather, tumour = (find_tissue_model(str(path)) for path in sorted(tmp_path.glob("*.pth"), reverse=True))
    assert list(TISSUE_NAMES)[kather.probabilities(np.eye(9)[3:4]).argmax()] == "TUM"
    assert [(kather.field_um, kather.pixels), (tumour.field_um, tumour.pixels)] == [(112, 224), (256, 512)]


def test_a_wsinfer_model_is_prepared_as_its_config_says(tmp_path):
    reference = torchvision.models.resnet18(num_classes=3).eval()
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    colours = {"mean": [0.7, 0.5, 0.6], "std": [0.2, 0.3, 0.1]}
    config = {
        "architecture": "resnet18",
        "class_names": ["colorectal_adenocarcinoma_epithelium", "cancer_associated_stroma", "normal_colon_mucosa"],
        "patch_size_pixels": 448,
        "spacing_um_px": 0.25,
        "transform": [
            {"name": "Resize", "arguments": {"size": 224}},
            {"name": "ToTensor"},
            {"name": "Normalize", "arguments": colours},
        ],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, tile = find_tissue_model(f"wsinfer@{tmp_path}"), probe_tiles()[0]
    prepared = torchvision.transforms.Normalize(**colours)(torchvision.transforms.ToTensor()(tile))
    with torch.no_grad():
        ours = model.probabilities(model.network().build()(torch.from_numpy(tile[None])).numpy())[0]
        assert np.allclose(ours[[8, 7, 6]], reference(prepared[None]).softmax(dim=1)[0], atol=1e-5)
    assert (model.field_um, model.pixels) == (112, 224)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "resnet34-idars-msi.pth",
            r"resnet34-idars-msi.pth doesn't hold the weights of resnet34-idars-msi.*no layer1.2",
        ),
        ("resnet18-kather100k.pth", "Give it to --filter"),
        ("best.pth", "NAME@FILE"),
    ],
)
def test_a_checkpoint_of_the_wrong_kind_is_refused_by_name(tmp_path, name, message):
    slide = save_tiff(tmp_path / "a.tiff", section(1, 1))
    with pytest.raises(InputError, match=message):
        histomsi.predict(slide, tmp_path / "out", model=always(tmp_path / name, "resnet18", 2, 0), keep="all")


def test_class_names_are_read_as_data_sets_spell_them():
    names = ["01_TUMOR", "03_COMPLEX", "06_MUCOSA", "mucus", "smooth_muscle", "08_EMPTY", "Non-tumour", "lymphocytes"]
    assert list(map(tissue_class, names)) == ["TUM", None, "NORM", "MUC", "MUS", "BACK", None, "LYM"]
    assert all(tissue_class(code) == tissue_class(words) == code for code, words in list(TISSUE_NAMES.items())[:9])
