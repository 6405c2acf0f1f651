import numpy as np
import pytest
from made_up import extract, save_tiff, section
from sklearn.decomposition import DictionaryLearning

from histomsi.slides.slide import resized
from histomsi.slides.stain import DENSITY, REFERENCE, Stains, density_map, estimate_stains, restain
from histomsi.slides.tile_folders import read_image

OTHER_LABORATORY = Stains(np.array([[0.65, 0.704, 0.286], [0.072, 0.99, 0.105]]), np.array([1.3, 0.7]))
# From MacenkoExtractor of TIAToolbox 2.1.3, on CoNSeP training fields reduced to 224 px.
TIATOOLBOX_MACENKO = {
    3: [[0.53, 0.792, 0.305], [0.263, 0.867, 0.423]],
    8: [[0.53, 0.775, 0.345], [0.234, 0.798, 0.555]],
}


def degrees(vectors, others):
    return np.degrees(np.arccos(((vectors * others).sum(axis=1) / np.linalg.norm(others, axis=1)).clip(max=1)))


@pytest.mark.parametrize("method", ["macenko", "vahadane"])
def test_planted_stains_are_recovered(method):
    rng = np.random.default_rng(0)
    amounts = rng.uniform(0.5, 1.6, (20_000, 2)) * (rng.random((20_000, 2)) < 0.55)
    pixels = np.rint(255 * np.exp(-amounts @ OTHER_LABORATORY.vectors)).astype(np.uint8)
    assert degrees(estimate_stains(pixels, method).vectors, OTHER_LABORATORY.vectors).max() < 4


@pytest.mark.parametrize("field", TIATOOLBOX_MACENKO)
def test_macenko_agrees_with_tiatoolbox(shared_data, field):
    tile = resized(read_image(shared_data / f"consep/images/train_{field}.jpg"), 224, 224)
    assert degrees(estimate_stains(tile, "macenko").vectors, np.array(TIATOOLBOX_MACENKO[field])).max() < 1.5


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_vahadane_agrees_with_scikit_learns_dictionary_learning():
    pixels = section(1, 1, margin=0).reshape(-1, 3)[::31]
    pixels = pixels[pixels[:, 1] < 170]
    learner = DictionaryLearning(2, alpha=0.1, fit_algorithm="cd", positive_code=True, positive_dict=True, max_iter=40)
    learner.set_params(dict_init=REFERENCE.vectors.copy(), code_init=np.full((len(pixels), 2), 0.3))
    expected = learner.fit(DENSITY[pixels].astype(float)).components_
    assert degrees(estimate_stains(pixels, "vahadane").vectors, expected).max() < 1.5


def test_restaining_follows_beer_lambert():
    tile = section(1, 1, margin=0)
    amounts = np.linalg.lstsq(REFERENCE.vectors.T, -np.log(tile.reshape(-1, 3) / 255).T, rcond=None)[0].T
    expected = 255 * np.exp(-(amounts * OTHER_LABORATORY.strengths / REFERENCE.strengths) @ OTHER_LABORATORY.vectors)
    restained = restain(tile, density_map(REFERENCE, OTHER_LABORATORY))
    assert np.abs(restained.reshape(-1, 3) - expected.clip(max=255)).max() <= 0.51


@pytest.mark.parametrize("method", ["macenko", "vahadane"])
def test_two_laboratories_slides_come_out_alike(tmp_path, method):
    images = section(), restain(section(), density_map(REFERENCE, OTHER_LABORATORY))
    paths = [save_tiff(tmp_path / f"{index}.tif", image) for index, image in enumerate(images)]

    def gap(stain):
        first, second = (extract(path, tmp_path / "store", stain=stain).features().mean(axis=0) for path in paths)
        return np.abs(first - second).max()

    assert gap("none") > 20
    assert gap(method) < 4


@pytest.mark.parametrize("method", ["macenko", "vahadane"])
def test_tiles_without_two_stains_have_no_estimate(method):
    three_pixels = np.full((224, 224, 3), 255, np.uint8)
    three_pixels[0, :3] = (120, 60, 150)
    flat = [np.full((224, 224, 3), colour, np.uint8) for colour in (255, 0, (200, 120, 180))]
    assert [estimate_stains(tile, method) for tile in [three_pixels, *flat]] == [None] * 4
