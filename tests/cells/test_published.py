import json

import cv2
import huggingface_hub
import numpy as np
import pytest
import torch
from drawn_nuclei import draw_discs, read_nuclei
from hovernet_reference import MODES, REFERENCE, patch, random_weights, touching_discs
from scipy.special import softmax

import histomsi
from histomsi.errors import InputError
from histomsi.methods.nuclei.segmenter import Segmenter
from histomsi.methods.nuclei.watershed import published_watershed
from histomsi.networks.hovernet import load_hovernet
from histomsi.networks.nucleus_models import load_nucleus_model
from histomsi.runtime.runner import Compute
from histomsi.slides.areas import Box

STORED = np.load(REFERENCE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = {mode: tmp_path_factory.mktemp(mode) / "weights.pth" for mode in MODES}
    for mode, path in paths.items():
        torch.save(random_weights(json.loads(STORED[f"{mode}_shapes"].item())), path)
    return paths


@pytest.mark.parametrize("mode", MODES)
def test_gives_tiatoolboxs_maps(files, mode):
    model, tile = load_nucleus_model(files[mode]), patch(MODES[mode][1])
    if mode == "fast":  # compiling is slow, so only one goes through the runtime
        row = Segmenter.open(model, Compute("fp32", workers=1)).run(tile)
    else:
        row = model.network.build()(torch.tensor(tile)).detach().numpy()
    maps = row.reshape(model.published.output_px, model.published.output_px, -1)[::9, ::9].transpose(2, 0, 1)
    nucleus, distances, types = (STORED[f"{mode}_{branch}"] for branch in ("np", "hv", "tp"))
    assert distances.std(axis=(1, 2)).min() > 0.05
    assert np.allclose(maps, [softmax(nucleus, 0)[1], *distances, *softmax(types[1:], 0)], atol=2e-3)


def test_gives_tiatoolboxs_nuclei():
    ours, theirs = published_watershed(touching_discs(), (140, 120)), STORED["labels"]
    pairs = set(zip(ours.ravel(), theirs.ravel(), strict=True))
    assert len(pairs) == len(np.unique(ours)) == len(np.unique(theirs)) > 15


@pytest.mark.parametrize("mode", MODES)
def test_patches_are_stitched_in_place(files, mode):
    model, pixels = load_nucleus_model(files[mode]), patch(640)[0]
    margin = (model.published.input_px - model.published.output_px) // 2
    middles = Segmenter(model, lambda tiles: tiles[:, margin:-margin, margin:-margin].astype(np.float32), 1, ())
    maps = middles._stitched(pixels, Box(70, 10, 640, 333), model.published)
    assert np.array_equal(maps[10:333, 70:], pixels[10:333, 70:]) and not maps[333:].any()


def test_a_name_is_fetched_from_the_hub(files, monkeypatch):
    served = {("TIACentre/TIAToolbox_pretrained_weights", "hovernet_fast-pannuke.pth"): files["fast"]}

    def download(*address):
        if address not in served:
            raise OSError
        return served[address]

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    # TIAToolbox: neoplastic, inflammatory, connective, dead, non-neoplastic epithelial.
    assert load_nucleus_model("hovernet_fast-pannuke").type_orders == ((0, 2, 3, 4, 1),)
    with pytest.raises(InputError, match="couldn't be downloaded"):
        load_nucleus_model("hovernet_original-consep")


@pytest.mark.parametrize("contents", [{"fc.weight": torch.ones(2)}, [1, 2], Box(0, 0, 1, 1), b"", b"junk"])
def test_other_files_are_refused(tmp_path, contents):
    path = tmp_path / "other.pth"
    path.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, path)
    with pytest.raises(InputError, match="isn't the weights of a HoVer-Net"):
        load_hovernet(path)


def test_cells_runs_a_published_model_on_an_image_of_any_size(files, tmp_path):
    cv2.imwrite(tmp_path / "a.png", draw_discs(90, 70)[0][..., ::-1])
    result = histomsi.cells(tmp_path / "a.png", tmp_path / "out", mpp=0.5, model=files["fast"], precision="fp32")
    assert result.tiles["status"][0] == "ok" and "PanNuke" in result.report.read_text()
    assert len(read_nuclei(tmp_path / "out" / "a.geojson")) == result.tiles["n_nuclei"][0]
