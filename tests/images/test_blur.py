import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from clipmill.errors import DamagedSampleError
from clipmill.images.blur import blur_boxes, gaussian_blur, in_either_frame, parse_boxes
from clipmill.images.decode import decode_image
from tests.support.samples import encode

SPANS = st.tuples(st.floats(0, 0.8), st.floats(0.1, 0.5))


def with_opencv(pixels, boxes):
    """DataComp's recipe, on the whole picture."""
    height, width = pixels.shape[:2]
    image, mask, longest = pixels.astype(np.float32) / 255, np.zeros((height, width, 3), np.float32), 0
    for box in boxes:
        x0, y0, x1, y1 = (int(fraction * size) for fraction, size in zip(box, (width, height) * 2, strict=True))
        side = max(x1 - x0, y1 - y0)
        longest = max(longest, side)
        x0, x1 = (min(max(int(x), 0), width - 1) for x in (x0 - 0.1 * side, x1 + 0.1 * side))
        y0, y1 = (min(max(int(y), 0), height - 1) for y in (y0 - 0.1 * side, y1 + 0.1 * side))
        mask[y0:y1, x0:x1] = 1
    sigma = 0.1 * longest
    blurred, weight = (cv2.GaussianBlur(a, (2 * math.ceil(4 * sigma) + 1,) * 2, sigma) for a in (image, mask))
    return ((image * (1 - weight) + blurred * weight) * 255).astype(np.uint8)


@given(st.integers(30, 120), st.integers(30, 120), st.lists(st.tuples(SPANS, SPANS), min_size=1, max_size=3))
def test_the_blur_is_datacomps(width, height, spans):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    boxes = [[x, y, x + across, y + down] for (x, across), (y, down) in spans]
    assert np.abs(blur_boxes(pixels, parse_boxes(boxes, "f")).astype(int) - with_opencv(pixels, boxes)).max() <= 1


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from([1, 3]), st.integers(1, 300))
def test_the_filter_gives_scipys_bits(width, height, channels, side):
    image = np.random.default_rng(0).random((height, width, channels), np.float32)
    sigma, radius = 0.1 * side, math.ceil(0.4 * side)
    expected = gaussian_filter(image, sigma, mode="mirror", radius=radius, axes=(0, 1))
    np.testing.assert_array_equal(gaussian_blur(image, sigma, radius), expected)


@pytest.mark.parametrize(
    "value", [None, "", {}, 3, [0.1, 0.1, 0.2, 0.2], [[10, 10, 50, 50]], [[0.5, 0.5, 0.2, 0.2]], [[None] * 4]]
)
def test_only_an_empty_list_means_no_faces(value):
    assert parse_boxes([], "faces").shape == (0, 4)
    with pytest.raises(DamagedSampleError, match="faces"):
        parse_boxes(value, "faces")


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_box_follows_its_face_through_exif_rotation(orientation):
    stored, exif = np.zeros((40, 60), np.uint8), Image.Exif()
    stored[4:12, 6:30], exif[0x0112] = 255, orientation
    data = encode(Image.fromarray(stored), exif=exif)
    upright = Image.fromarray(decode_image(data, 0))
    given_box, turned = in_either_frame(parse_boxes("[[0.1, 0.1, 0.5, 0.3]]", "f"), data)
    assert given_box.tolist() == [0.1, 0.1, 0.5, 0.3]
    assert (turned * (upright.size * 2)).tolist() == pytest.approx(upright.getbbox())
