"""Other tools' feature files, and the folders that they lie in."""

import h5py
import numpy as np
import other_tools as tools
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from histomsi.errors import InputError, RegionError
from histomsi.slides.feature_files import FeatureSource
from histomsi.slides.layout import spread_out
from histomsi.slides.regions import find_regions
from histomsi.slides.sources import Reading

VALUES = np.random.default_rng(0).normal(size=(7, 16)).astype(np.float16).astype(np.float32)
ORDER = spread_out(7)
# The name, the stated fields, and whether there are coordinates.
EXPECTED = {
    tools.stamp: ("stamp:virchow2", [256], True),
    tools.stamp_2_0: ("stamp:ctranspath", [128], True),
    tools.stamp_1: ("stamp:mahmood-uni-56ef09b4+macenko", [256], True),
    tools.trident: ("trident:uni_v1", [128], True),
    tools.trident_pt: ("trident:uni_v1", [128], False),
    tools.clam: ("clam:unnamed", [], True),
    tools.clam_pt: ("clam:unnamed", [], False),
    tools.npy: ("npy:unnamed", [], False),
}


def read(path, field_um=None):
    source = FeatureSource.of_files([path])
    return source.read(field_um or [*source.fields(), 256][0])


def regions(*inputs):
    return find_regions(list(inputs), Reading())[0]


@pytest.mark.parametrize("save", EXPECTED)
def test_a_tools_folder_gives_each_slide_once(tmp_path, save):
    encoder, fields, has_coords = EXPECTED[save]
    for name in ("007", "H.20.7"):
        save(tmp_path, name, VALUES)
    first, second = regions(tmp_path)
    assert (first.name, second.name, first.source.fields()) == ("007", "H.20.7", fields)
    field_um = [*fields, 200][0]
    features = first.source.read(field_um)
    assert (features.encoder, features.stain, features.layout.geometry) == (encoder, "none", None)
    assert np.array_equal(features.values, VALUES[ORDER])
    assert np.array_equal(features.fingerprints, FeatureSource.of_array(VALUES).read(256).fingerprints[ORDER])
    corners = tools.grid(7, field_um) if has_coords else np.full((7, 2), np.nan)
    assert np.allclose(features.layout.corners, corners[ORDER], equal_nan=True)
    if fields:
        with pytest.raises(RegionError, match=f"{field_um} µm tiles, where 112"):
            first.source.read(112)


@pytest.mark.parametrize("save", EXPECTED)
def test_broken_files_are_refused(tmp_path, save):
    with pytest.raises(RegionError, match="no tiles"):
        read(save(tmp_path, "a", VALUES[:0]))
    with pytest.raises(RegionError, match="finite"):
        read(save(tmp_path, "a", np.where(VALUES > 2, np.nan, VALUES)))
    path = save(tmp_path, "a", VALUES)
    for content in (path.read_bytes()[:-150], b"", b"version https://git-lfs"):
        path.write_bytes(content)
        with pytest.raises(RegionError, match="damaged"):
            read(path)


def test_all_that_is_known_of_the_features_is_in_their_name(tmp_path):
    pooled = tmp_path / tools.TRIDENT_TILES / "slide_features_titan/a.h5"
    names = [
        read(tools.stamp(tmp_path, "a", VALUES, tile_size_px=512)).encoder,
        read(tools.stamp(tmp_path, "a", VALUES, "ticon", tile_extractor="uni2")).encoder,
        read(tools.stamp(tmp_path, "a", VALUES[:1], encoder="titan", feat_type="slide")).encoder,
        read(tools.trident(tmp_path, "a", VALUES, pixels=224)).encoder,
        read(tools.save_h5(pooled, features=VALUES[0], coords=tools.grid(7, 512))).encoder,
        read(tools.trident(tmp_path, "a", VALUES, "virchow2").rename(tmp_path / "moved.h5")).encoder,
    ]
    assert names == [
        "stamp:virchow2@512px",
        "stamp:ticon+uni2",
        "stamp:virchow2+titan+slide",
        "trident:uni_v1@224px",
        "trident:titan+pooled",
        "trident:virchow2",
    ]


def test_the_real_stamp_file_of_2023(shared_data):
    (region,) = regions(*shared_data.glob("features/*.h5"))
    features = region.source.read(256)
    assert (features.encoder, features.values.shape) == ("stamp:xiyuewang-ctranspath-7c998680", (1896, 768))
    assert region.source.fields() == [256]
    corners = features.layout.corners
    assert min(corners.round().tolist()) == [0, 256]
    assert (np.ptp(corners[:50], axis=0) > 0.8 * np.ptp(corners, axis=0)).all()  # any first few are spread out


def test_augmented_copies_are_no_tiles(tmp_path):
    path = tools.save_h5(tmp_path / "a.h5", feats=VALUES, coords=tools.grid(7, 224), augmented=np.arange(7) > 3)
    assert np.array_equal(read(path).values, VALUES[spread_out(4)])


def test_rows_and_coordinates_must_agree(tmp_path):
    with pytest.raises(RegionError, match="7 rows of features for 6 tiles"):
        read(tools.save_h5(tmp_path / "a.h5", features=VALUES, coords=tools.grid(6, 256)))


def test_a_pt_file_may_be_a_dictionary_but_runs_no_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return type(tmp_path).touch, (tmp_path / "ran",)

    content = {"features": torch.tensor(VALUES).bfloat16()[None], "coords": torch.tensor(tools.grid(7, 9))}
    assert np.allclose(read(tools.save_pt(tmp_path / "a.pt", content)).values, VALUES[ORDER], atol=0.02)
    with pytest.raises(RegionError, match="no features"):
        read(tools.save_pt(tmp_path / "a.pt", {"fc.weight": torch.zeros(2, 16)}))
    np.save(tmp_path / "a.npy", np.array([Touches()]))
    for path in (tools.save_pt(tmp_path / "a.pt", np.array([Touches()])), tmp_path / "a.npy"):
        with pytest.raises(RegionError, match="more than numbers"):
            read(path)
    assert not (tmp_path / "ran").exists()


@given(st.sampled_from(["tile_size_um", "tile_size_px", "extractor", "unit"]), st.floats() | st.sampled_from(["", "x"]))
def test_any_attribute_is_read_or_refused(tmp_path_factory, name, value):
    path = tools.stamp(tmp_path_factory.getbasetemp() / "attributes", "a", VALUES)
    with h5py.File(path, "a") as file:
        file.attrs[name] = value
    try:
        assert 0 < read(path).layout.field_um < np.inf
    except RegionError as refusal:
        assert refusal.remedy


class TestFolders:
    def test_two_magnifications_are_one_slides_two_fields(self, tmp_path):
        for magnification in (10, 20):
            tools.trident(tmp_path, "a", VALUES, magnification=magnification)
        (region,) = regions(tmp_path)
        assert sorted(region.source.fields()) == [128, 256]

    @pytest.mark.parametrize("save", [tools.stamp, tools.trident])
    def test_two_encoders_do_not_make_two_patients(self, tmp_path, save):
        paths = [save(tmp_path, "a", VALUES, encoder) for encoder in ("uni", "phikon")]
        with pytest.raises(InputError, match="several sets of features for 'a'"):
            regions(tmp_path)
        assert [region.name for region in regions(paths[0].parent)] == ["a"]

    def test_namesakes_of_two_cohorts_stay_apart(self, tmp_path):
        for cohort in ("leeds", "york"):
            tools.clam(tmp_path / cohort, "1", VALUES)
        assert [region.name for region in regions(tmp_path)] == ["leeds_1", "york_1"]

    def test_patch_files_alone_are_explained(self, tmp_path):
        tools.clam(tmp_path, "a", VALUES)
        with pytest.raises(InputError, match="extract their features first"):
            regions(tmp_path / "patches")
        with pytest.raises(RegionError, match="places of tiles, but no features"):
            read(tmp_path / "patches/a.h5")

    def test_arrays_beside_tiles_are_not_features(self, tmp_path):
        tools.save_pictures("0", tmp_path / "P1")
        tools.npy(tmp_path / "P1", "0", VALUES)
        assert [region.name for region in regions(tmp_path)] == ["P1"]
