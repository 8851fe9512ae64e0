import io
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from clipmill.errors import DamagedSampleError
from clipmill.images.decode import decode_image

RED_ON_THE_LEFT = np.zeros((32, 64, 3), np.uint8)
RED_ON_THE_LEFT[:, :32, 0] = 255


def saved(kind, **settings):
    pillow_heif.register_heif_opener()
    Image.fromarray(RED_ON_THE_LEFT).save(encoded := io.BytesIO(), kind, **settings)
    return encoded.getvalue()


@pytest.mark.parametrize("kind", ["HEIF", "JPEG2000", "AVIF"])
def test_formats_of_phones_and_archives(kind):
    assert np.abs(decode_image(saved(kind), 0).astype(int) - RED_ON_THE_LEFT).mean() < 4


def test_a_heic_photo_is_turned_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = decode_image(saved("HEIF", exif=exif.tobytes()), 0)
    assert np.abs(pixels.astype(int) - np.rot90(RED_ON_THE_LEFT, -1)).mean() < 4


def test_heic_without_its_library_names_the_extra(monkeypatch):
    data = saved("HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DamagedSampleError, match=r"\[heic\] extra"):
        decode_image(data, 0)


def test_a_large_colour_profile_is_no_damage_but_a_bomb_is():
    assert np.array_equal(decode_image(saved("PNG", icc_profile=bytes(3_000_000)), 0), RED_ON_THE_LEFT)
    with pytest.raises(DamagedSampleError, match="too large"):
        decode_image(saved("PNG", icc_profile=bytes(40_000_000)), 0)
