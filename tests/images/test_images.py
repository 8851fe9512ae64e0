import io
import random
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision.transforms import RandomResizedCrop

from clipmill.data.augment import Augment, resized_crop
from clipmill.errors import DamagedSampleError
from clipmill.images.crop import crop_box
from clipmill.images.decode import decode_image
from clipmill.options.data import Augmentation
from tests.support.samples import encode, picture

PHOTO = picture(0, (60, 40))
PREPROCESS = {"size": [16, 24], "interpolation": "bicubic"}


def decode(data):
    return decode_image(data, max_pixels=10**6).astype(int)


def drawing(ink, hidden):
    image = Image.new("RGBA", (20, 20), (*hidden, 0))
    ImageDraw.Draw(image).rectangle((5, 5, 14, 14), fill=(*ink, 255))
    return image


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_the_quick_jpeg_decoder_gives_pillows_pixels(mode, options):
    data = encode(PHOTO.convert(mode), "JPEG", **options)
    assert np.array_equal(decode(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette", "webp"])
@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)], ids=["dark", "white"])
def test_a_drawing_on_transparency_stays_visible(kind, ink, background):
    image = drawing((ink,) * 3, hidden=(ink,) * 3)
    data = encode(image.quantize() if kind == "palette" else image.convert("LA" if kind == "LA" else "RGBA"))
    pixels = decode(encode(image, "WEBP", lossless=True) if kind == "webp" else data)
    assert (pixels[10, 10].tolist(), pixels[0, 0].tolist()) == ([ink] * 3, [background] * 3)


def test_colours_under_transparent_pixels_stay_hidden():
    assert np.array_equal(*(decode(encode(drawing((9, 9, 9), hidden))) for hidden in [(255, 0, 0), (0, 0, 255)]))


def test_a_white_figure_with_a_dark_outline_keeps_its_outline():
    image = drawing((255, 255, 255), (0, 0, 0))
    ImageDraw.Draw(image).rectangle((5, 5, 14, 14), outline="black")
    assert decode(encode(image))[0, 0].tolist() == [255] * 3


def test_sixteen_bit_grey_keeps_its_tones():
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(decode(encode(Image.fromarray(ramp * 257)))[..., 1], ramp)


def test_cmyk_palette_and_animation():
    assert np.abs(decode(encode(PHOTO.convert("CMYK"), "JPEG", quality=98)) - np.array(PHOTO)).mean() < 2
    assert np.array_equal(decode(encode(PHOTO.quantize())), PHOTO.quantize().convert("RGB"))
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert np.array_equal(decode(encode(red, "GIF", save_all=True, append_images=[blue])), red)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=98)
    assert np.abs(decode(data) - np.array(PHOTO)).mean() < 5


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encode(PHOTO, "JPEG", quality=98)[:1500], "does not decode"),
        (encode(PHOTO)[:500], "does not decode"),
        (b"", "empty"),
        (b"<!DOCTYPE html><html>404", "not an image.*DOCTYPE"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    ],
    ids=["half a JPEG", "half a PNG", "zero bytes", "HTML", "PostScript"],
)
def test_damage_is_named(data, reason):
    with pytest.raises(DamagedSampleError, match=reason):
        decode(data)


def test_a_huge_image_is_refused_from_its_header():
    data = encode(PHOTO)
    header = b"IHDR" + struct.pack(">II", 25_000, 25_000) + data[24:29]
    with pytest.raises(DamagedSampleError, match="25000 x 25000 pixels, over --max-image-pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.floats(0, 0.999), st.binary(min_size=1, max_size=8))
def test_any_corruption_gives_pixels_or_a_reason(kind, where, noise):
    data = bytearray(encode(PHOTO, kind))
    start = int(where**3 * len(data))
    data[start : start + len(noise)] = noise
    try:
        assert decode(bytes(data)).shape[2] == 3
    except DamagedSampleError as error:
        assert "image" in str(error)


@settings(max_examples=400)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 999), st.sampled_from(["bicubic", "bilinear"]))
def test_the_resize_is_within_two_of_pillows(width, height, seed, interpolation):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    box = crop_box(width, height, Augmentation(scale=(0.2, 1)), random.Random(seed))
    crop = Image.fromarray(pixels).crop((box.left, box.top, box.left + box.width, box.top + box.height))
    expected = np.array(crop.resize((64, 48), Image.Resampling[interpolation.upper()]), dtype=int)
    assert np.abs(resized_crop(pixels, box, (48, 64), interpolation).permute(1, 2, 0).numpy() - expected).max() <= 2


@pytest.mark.parametrize(("size", "scale"), [((100, 90), (0.9, 1.0)), ((100, 60), (0.1, 1.0)), ((20, 100), (0.9, 1.0))])
def test_crops_are_distributed_as_torchvisions(size, scale):
    torch.manual_seed(0)
    options, image = Augmentation(scale=scale), Image.new("L", size)
    theirs = np.array([RandomResizedCrop.get_params(image, scale, options.ratio) for _ in range(3000)])[:, [1, 0, 3, 2]]
    ours = np.array([crop_box(*size, options, random.Random(seed)) for seed in range(3000)])
    assert np.abs(ours.mean(0) - theirs.mean(0)).max() < 1.2
    assert np.abs(ours.std(0) - theirs.std(0)).max() < 1.2


@pytest.mark.parametrize(
    "options",
    [
        {"scale": (0.3, 1)},
        {"scale": (1, 1), "color_jitter": (0.4, 0.4, 0.4, 0.1), "color_jitter_prob": 1},
        {"scale": (1, 1), "use_timm": True, "re_prob": 1, "color_jitter": 0.4},
    ],
)
def test_the_seed_alone_decides_the_augmentation(options):
    augment, before = Augment(Augmentation(**options), PREPROCESS), torch.get_rng_state()
    first, other, again = (augment(np.array(PHOTO), seed) for seed in (2**64 - 1, 2, 2**64 - 1))
    assert first.shape == (16, 24, 3)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_grey_scale_comes_with_its_probability():
    augment = Augment(Augmentation(gray_scale_prob=0.25), PREPROCESS)
    images = [augment(np.array(PHOTO), seed) for seed in range(400)]
    assert 75 < sum(torch.equal(image[..., 0], image[..., 1]) for image in images) < 125
