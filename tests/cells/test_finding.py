import numpy as np
import pytest
from drawn_nuclei import disc_segmenter, draw_discs, pixels_within
from hypothesis import assume, given
from hypothesis.extra.numpy import arrays
from PIL import Image
from skimage.measure import label

from histomsi.errors import InputError
from histomsi.methods.nuclei.crops import target_maps
from histomsi.methods.nuclei.finding import _new_nuclei, find_instances
from histomsi.methods.nuclei.nucleus import Nucleus, solid
from histomsi.methods.nuclei.segmenter import Window
from histomsi.methods.nuclei.watershed import light_watershed
from histomsi.slides.areas import Area, Box
from histomsi.slides.plain_images import ImagePyramid
from histomsi.slides.slide import Slide
from histomsi.stats.segmentation import Instances, compare


@given(arrays(bool, (7, 6)))
def test_any_mask_gives_a_simple_ring_round_exactly_its_pixels(mask):
    assume(mask.any())
    nucleus = Nucleus(Box(100, 50, 106, 57), solid(mask), 0, 1)
    ring = nucleus.outline
    assert (ring[0] == ring[-1]).all() and (np.count_nonzero(np.diff(ring, axis=0), axis=1) == 1).all()
    # The pixels' edges along it: it touches itself if it comes to any corner twice.
    steps = np.concatenate([np.tile(np.sign(step), (abs(step).sum(), 1)) for step in np.diff(ring, axis=0)])
    assert len(np.unique(steps.cumsum(axis=0), axis=0)) == len(steps)
    assert np.array_equal(pixels_within(ring), np.argwhere(nucleus.mask.T) + np.array([100, 50]))
    assert nucleus.centre == pytest.approx(pixels_within(ring).mean(axis=0) + 0.5)


def test_touching_nuclei_are_separated():
    y, x = np.mgrid[:64, :96]
    distances = np.array([np.hypot(x - left, y - top) for left, top in ((30, 30), (48, 30), (40, 46))])
    truth = Instances(np.where(distances.min(axis=0) < 12, distances.argmin(axis=0) + 1, 0), np.zeros(3, int))
    maps = target_maps(truth.labels.astype(np.uint16), truth.types)[0].transpose(1, 2, 0)
    assert compare(truth, Instances(light_watershed(maps.copy(), (96, 64)), truth.types)).scores["pq"] > 0.9


def test_a_clear_nucleus_too_small_for_a_marker_is_kept():
    maps = np.zeros((20, 20, 4), np.float32)
    maps[2:5, 2:5, 0] = maps[10:16, 10:16, 0] = maps[11:15, 11:15, 3] = 1
    labels = light_watershed(maps, (40, 40))
    assert len({0, labels[7, 7], labels[26, 26]}) == len(np.unique(labels)) == 3


@pytest.mark.parametrize(("width", "height", "mpp"), [(1100, 700, 0.25), (560, 300, 0.5), (700, 90, 0.2)])
def test_each_nucleus_is_found_once_across_blocks_and_at_the_edges(width, height, mpp):
    image, discs = draw_discs(width, height)
    truth = label(image[..., 1] < 100)
    types = np.zeros(len(discs), int)
    types[truth[discs[:, 1], discs[:, 0]] - 1] = discs[:, 2]
    agreement = compare(Instances(truth, types), find_instances(disc_segmenter(), image, mpp))
    assert agreement.scores["dq"] == 1 and agreement.scores["sq"] > 0.88
    assert np.array_equal(*agreement.pairs.T)


def test_two_windows_that_disagree_about_a_centre_keep_the_nucleus_once():
    def seen(left):
        nucleus = Nucleus(Box(left, 0, left + 20, 20), np.ones((20, 20), bool), 0, 1)
        return Window(Box(0, 0, 200, 50), np.empty(0), [nucleus])

    for first, second in ((88, 92), (92, 88)):  # each claims it; each leaves it to the other
        kept = _new_nuclei(seen(first), Box(0, 0, 100, 50), 8, [])
        assert len(kept + _new_nuclei(seen(second), Box(100, 0, 200, 50), 8, kept)) == 1


def test_mirrored_views_are_turned_back():
    tile = draw_discs(640, 640)[0][None]
    assert np.allclose(disc_segmenter(8)._maps(tile)[..., :4], disc_segmenter(1)._maps(tile)[..., :4], atol=1e-4)


def test_a_doubtful_order_of_types_is_settled_on_the_images():
    orders = (0, 2, 3, 4), (4, 2, 0, 3)

    def settled(truth, kinds):
        slide = Slide(ImagePyramid(Image.fromarray(draw_discs(500, 500, kinds=kinds)[0])), 0.25)
        segmenter = disc_segmenter(order=truth, type_orders=orders)
        return segmenter.with_order_settled(disc_segmenter(), [(slide, Area(slide).box)]).type_order

    assert tuple(settled(order, [0, 2, 3]) for order in orders) == orders
    with pytest.raises(InputError, match="two orders of types"):
        settled(orders[0], [2])
