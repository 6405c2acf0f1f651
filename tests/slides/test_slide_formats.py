"""DICOM, CZI, plain images, the TIFFs of converters, and QuPath's regions."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import h5py
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from made_up import GLASS, extract, save_tiff, section
from PIL import Image

import histomsi
from histomsi.errors import RegionError
from histomsi.slides import plain_images, tiff
from histomsi.slides.dicom import DicomPyramid
from histomsi.slides.pyramid import open_pyramid
from histomsi.slides.regions import find_regions
from histomsi.slides.sources import Reading
from histomsi.slides.synthetic import MPP

WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"


def item(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def save_dicom(path, image, series="1.2.3", downsample=1, glass="Unknown"):
    """One level, in JPEG without chroma subsampling."""
    image = cv2.resize(image, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
    (height, width, _), mm = image.shape, round(MPP * downsample / 1000, 9)
    padded = np.pad(image, [(0, -height % 128), (0, -width % 128), (0, 0)])
    frames = [
        imagecodecs.jpeg8_encode(padded[y : y + 128, x : x + 128], 95, subsampling="444")
        for y in range(0, height, 128)
        for x in range(0, width, 128)
    ]
    dataset = item(
        SOPClassUID=WHOLE_SLIDE,
        SOPInstanceUID=f"{series}.{downsample}",
        StudyInstanceUID="1.2",
        SeriesInstanceUID=series,
        FrameOfReferenceUID=f"{series}.0",
        ContainerIdentifier=glass,
        ImageType=["DERIVED", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        ImagedVolumeWidth=width * mm,
        ImagedVolumeHeight=height * mm,
        ImagedVolumeDepth=1,
        Rows=128,
        Columns=128,
        NumberOfFrames=len(frames),
        SamplesPerPixel=3,
        PhotometricInterpretation="YBR_FULL",
        PlanarConfiguration=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        OpticalPathSequence=[item(OpticalPathIdentifier="0")],
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[item(PixelSpacing=[mm, mm])])],
        PixelData=pydicom.encaps.encapsulate(frames),
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset(item(TransferSyntaxUID=pydicom.uid.JPEGBaseline8Bit))
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_czi(path, image):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(path), compression_options="zstd1:ExplicitLevel=1") as file:
        for left in range(0, image.shape[1], 256):  # a mosaic, away from the stage's origin
            file.write(np.ascontiguousarray(image[:, left : left + 256, ::-1]), (left - 5000, 700))
        file.write_metadata(scale_x=MPP / 1e6, scale_y=MPP / 1e6)
    return path


def save_plain(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, lossless=True, compress_level=1, quality=95)
    return path


def save_channels(path, image):
    scale = {"axes": "CYX", "PhysicalSizeX": MPP, "PhysicalSizeY": MPP}
    with tifffile.TiffWriter(path, ome=True) as writer:
        options = {"tile": (128, 128), "photometric": "minisblack"}
        writer.write(image.transpose(2, 0, 1), subifds=1, metadata=scale, **options)
        writer.write(image[::2, ::2].transpose(2, 0, 1), subfiletype=1, **options)
    return path


def save_imagej(path, image):
    tifffile.imwrite(path, image, imagej=True, resolution=(1 / MPP, 1 / MPP), metadata={"unit": "micron"})
    return path


SAVERS = {
    "a.dcm": save_dicom,
    "a.czi": save_czi,
    "a.png": save_plain,
    "a.jpg": save_plain,
    "a.bmp": save_plain,
    "channels.ome.tif": save_channels,
    "imagej.tif": save_imagej,
}


def names(*inputs):
    return [region.name for region in find_regions(list(inputs), Reading())[0]]


@pytest.fixture(scope="module", params=SAVERS)
def saved(request, tmp_path_factory):
    image = section(2, 1, margin=20)
    return SAVERS[request.param](tmp_path_factory.mktemp("format") / request.param, image), image


@pytest.fixture(scope="module")
def opened(saved):
    return open_pyramid(saved[0]), np.pad(saved[1], [(600,), (600,), (0,)], constant_values=255).astype(int)


@given(st.integers(-200, 600), st.integers(-200, 400), st.integers(20, 300), st.integers(20, 300))
def test_any_window_has_its_pixels_and_is_white_outside(opened, left, top, width, height):
    pyramid, padded = opened
    expected = padded[600 + top :, 600 + left :][:height, :width]
    assert np.abs(pyramid.read(0, left, top, width, height) - expected).mean() < 4


def test_threads_read_the_same_pixels(saved):
    pyramid, places = open_pyramid(saved[0]), [(x, y) for x in range(0, 400, 50) for y in range(0, 200, 50)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda place: pyramid.read(0, *place, 150, 150), places))
    assert np.array_equal(together, [pyramid.read(0, *place, 150, 150) for place in places])


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_tiles_of_a_tiff(tmp_path, name):
    image, is_plain = section(8, 1), SAVERS[name] is save_plain
    expected, path = extract(save_tiff(tmp_path / "a.tif", image), tmp_path / "s"), SAVERS[name](tmp_path / name, image)
    found = extract(path, tmp_path / "s", mpp=MPP if is_plain else None)
    assert np.array_equal(found.layout.corners, expected.layout.corners)
    assert np.abs(found.features() - expected.features()).max() < 1
    if is_plain:
        with pytest.raises(RegionError, match="no scale"):
            extract(path, tmp_path / "s")
    found.close()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(RegionError, match="truncated"):
        extract(path, tmp_path / "s", mpp=MPP)


@pytest.mark.parametrize("name", ["a.png", "a.czi", "channels.ome.tif"])
def test_grey_levels_and_fluorescence_are_not_he(tmp_path, name):
    image = section(8, 1)
    changed = {"a.png": image[..., 1], "a.czi": image[..., 1:2]}.get(name, (GLASS - image.clip(max=GLASS)) // 2)
    with pytest.raises(RegionError, match="not H&E"):
        extract(SAVERS[name](tmp_path / name, changed), tmp_path / "store", mpp=MPP)


def test_a_czi_without_its_reader_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE")
    monkeypatch.setitem(sys.modules, "pylibCZIrw", None)
    with pytest.raises(RegionError, match=r"histomsi\[czi\]"):
        open_pyramid(tmp_path / "a.czi")


class TestDicom:
    def test_a_series_is_one_slide_whichever_file_is_given(self, tmp_path):
        files = [save_dicom(tmp_path / f"P1/1.2.3.{step}", section(), downsample=step) for step in (4, 1)]
        assert names(tmp_path) == names(files[0]) == names(*files) == ["P1"]
        pyramid = DicomPyramid(files[0])
        assert pyramid.mpp == pytest.approx((MPP, MPP))
        assert [level.downsample for level in pyramid.levels] == [1, 4]
        assert np.abs(pyramid.read(1, 60, 60, 99, 99).mean() - section()[240:636, 240:636].mean()) < 1

    def test_a_lost_finest_level_is_not_replaced_by_a_coarser_one(self, tmp_path):
        finest, _ = (save_dicom(tmp_path / f"{step}.dcm", section(), downsample=step) for step in (1, 2))
        whole = finest.read_bytes()
        for kept in (len(whole) // 2, whole.index(b"\xff\xd8")):
            finest.write_bytes(whole[:kept])
            with pytest.raises(RegionError, match="truncated"):
                extract(finest, tmp_path / "store")

    def test_series_that_share_a_folder_are_told_apart(self, tmp_path):
        for series, glass in {"1.1": "H20/7", "1.2": "Unknown", "1.3": "Unknown"}.items():
            for step in (1, 2):
                save_dicom(tmp_path / f"{series}-{step}.dcm", section(1, 1), series, step, glass)
        save_dicom(tmp_path / "P4.dcm", section(1, 1), "1.4")
        (tmp_path / "P5.dcm").write_bytes(b"lost")
        assert names(tmp_path) == ["1.2", "1.3", "H20_7", "P4", "P5"]
        assert names(tmp_path / "1.1-2.dcm") == ["H20_7"]

    def test_the_real_series_without_its_levels_is_refused(self, shared_data, tmp_path):
        for file in (shared_data / "slides/dicom-CMU-1-Small-Region").iterdir():
            if file.stat().st_size < 1e6:
                shutil.copy(file, tmp_path)
        with pytest.raises(RegionError, match="all the files of its series"):
            extract(tmp_path, tmp_path / "store")


class TestPlainImages:
    def test_large_images_are_slides_unless_they_picture_one(self, tmp_path):
        for name in ("P1.png", "P2.jpg", "P3_whole.jpg", "box thumbnail.png", "masks/P3.jpg"):
            save_plain(tmp_path / name, np.zeros((8, 2100, 3), np.uint8))
        save_plain(tmp_path / "small.png", np.zeros((8, 8, 3), np.uint8))
        (tmp_path / "P3.svs").touch()
        assert names(tmp_path) == ["P1", "P2", "P3"]
        assert names(tmp_path / "box thumbnail.png") == ["box thumbnail"]

    def test_a_large_image_among_tiles_is_their_picture(self, tmp_path):
        for index in range(5):
            save_plain(tmp_path / f"20x_256px/P1/{index}.png", np.zeros((8, 8 if index else 2100, 3), np.uint8))
        assert names(tmp_path) == ["P1"]

    def test_the_limit_is_ours_and_not_pillows(self, tmp_path, monkeypatch):
        path = save_plain(tmp_path / "a.png", section(8, 1))
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
        assert open_pyramid(path).read(0, 0, 0, 50, 50).max() == GLASS
        monkeypatch.setattr(plain_images, "MAX_PIXELS", 10_000)
        with pytest.raises(RegionError, match="tiled TIFF"):
            open_pyramid(path)


class TestTiff:
    def test_one_uncompressed_strip_may_be_any_size(self, tmp_path, monkeypatch):
        monkeypatch.setattr(tiff, "MAX_SEGMENT_PIXELS", 1000)
        assert len(extract(save_imagej(tmp_path / "a.tif", section()), tmp_path / "store").kept) == 12
        with pytest.raises(RegionError, match="in one piece"):
            open_pyramid(save_tiff(tmp_path / "b.tif", section(), tile=None, compression="zlib"))

    @pytest.mark.parametrize("stored_as", ["RGB", "YCbCr"])
    def test_jpeg_2000_gives_rgb_whichever_it_holds(self, tmp_path, stored_as):
        for image in (section(1, 1, margin=16), section(2, 2, margin=0)[:256, :256], section()[:256, :256]):
            stored = np.asarray(Image.fromarray(image).convert(stored_as))
            path = save_tiff(tmp_path / "a.tif", stored, compression=33004)
            assert np.abs(open_pyramid(path).read(0, 0, 0, 256, 256) - image.astype(int)).mean() < 2

    def test_several_scans_in_one_file_are_refused_but_its_levels_are_not(self, tmp_path):
        def save(second):
            with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
                for image in (section(), second):
                    writer.write(image, tile=(128, 128), photometric="rgb", metadata={"PhysicalSizeX": MPP})
            return tmp_path / "a.ome.tif"

        assert [level.downsample for level in open_pyramid(save(section()[::2, ::2])).levels] == [1, 2]
        for other in (section(seed=1), section(1, 3)):
            with pytest.raises(RegionError, match="2 separate scans"):
                open_pyramid(save(other))


class TestRoi:
    def annotation(self, left, right, name=None):
        ring = [[224 * x, 224 * y] for x, y in [(left, 1), (right, 1), (right, 4), (left, 4), (left, 1)]]
        properties = {"objectType": "annotation", "classification": name and {"name": name}}
        return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}

    def columns(self, tmp_path, features, name="a.geojson"):
        (tmp_path / name).write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8-sig")
        tiles = extract(save_tiff(tmp_path / "a.tif", section()), tmp_path / "store", roi=tmp_path)
        return sorted(set(tiles.layout.cells()[:, 0]))

    @pytest.mark.parametrize("name", ["a.geojson", "a.tif.geojson", "a.json"])
    def test_ignored_areas_are_cut_out(self, tmp_path, name):
        drawn = [self.annotation(1, 4, "Tumor"), self.annotation(2, 3, "Ignore*"), self.annotation(4, 5, "Ignore*")]
        assert self.columns(tmp_path, drawn, name) == [1, 3]

    def test_regions_that_leave_nothing_say_so(self, tmp_path):
        with pytest.raises(RegionError, match="no annotated area"):
            self.columns(tmp_path, [self.annotation(1, 2), self.annotation(0, 3, "Ignore*")])
        with pytest.raises(RegionError, match="no tissue inside"):
            self.columns(tmp_path, [self.annotation(50, 60)])
        with pytest.raises(RegionError, match="unreadable ROI"):
            self.columns(tmp_path, [self.annotation(1, float("nan"))])


def test_one_real_slide_in_four_formats_gives_the_same_features(shared_data, tmp_path):
    slides = [*(shared_data / "slides").glob("*CMU-1-Small-Region*")]
    made = histomsi.embed(slides, tmp_path, encoder="dinov2-small-mid", mpp=0.499, keep="all").regions
    features = {}
    for name, path in zip(made["region"], made["path"], strict=True):
        with h5py.File(path) as file:
            features[name] = (values := file["feats"][()].astype(float)) / np.linalg.norm(values, axis=1)[:, None]
    svs = features.pop("CMU-1-Small-Region")
    assert len(features) == 3
    for name, other in features.items():
        assert np.array_equal((other @ svs.T).argmax(axis=1), range(len(svs)))
        assert (other * svs).sum(axis=1).mean() > (0.9999 if "dicom" in name else 0.97)
