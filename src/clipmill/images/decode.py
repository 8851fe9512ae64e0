"""From encoded bytes to the picture that a person sees, in 8-bit RGB."""

import contextlib
import io
import os
import threading
import warnings
from collections.abc import Iterator

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from clipmill.errors import DamagedSampleError, first_line
from clipmill.images.visible import exif_orientation, visible_rgb

Pixels = NDArray[np.uint8]  # height, width, RGB

# Not every format of Pillow's: some, such as EPS, run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIC_MARKS = tuple(b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"))
# Pillow's own limit on a PNG's colour profile or text is 1 MiB, and a printer's profile is larger.
_MAX_PNG_METADATA = 1 << 25
# JFIF, comments, restart intervals, quantisation and Huffman tables, and baseline and progressive frame headers.
_PLAIN_SEGMENTS = {b"\xff\xe0", b"\xff\xfe", b"\xff\xdd", b"\xff\xdb", b"\xff\xc4", b"\xff\xc0", b"\xff\xc2"}
_ONE_AT_A_TIME = threading.Lock()


def decode_image(data: bytes, max_pixels: int, enough_side: int | None = None) -> Pixels:
    """Raises `DamagedSampleError`, from the header alone if the image has more than `max_pixels`.

    With `enough_side`, a JPEG is decoded at a half, a quarter or an eighth of its size, if both sides stay that long.
    """
    if (pixels := _decode_plain_jpeg(data, max_pixels, enough_side)) is not None:
        return pixels
    try:
        with _opened(data) as image:
            if 0 < max_pixels < image.width * image.height:
                size = f"{image.width} x {image.height}"
                raise DamagedSampleError(f"the image has {size} pixels, over --max-image-pixels {max_pixels}")
            if enough_side and min(image.size) >= 2 * enough_side:
                image.draft(None, (enough_side, enough_side))
            elif image.format == "JPEG" and image.mode in ("RGB", "L") and exif_orientation(image) == 1:
                with contextlib.suppress(ValueError):  # Pillow judges whatever the quick decoder dislikes
                    return simplejpeg.decode_jpeg(data, colorspace="RGB")
            return np.array(visible_rgb(image))
    except UnidentifiedImageError:
        raise DamagedSampleError(f"not an image: it starts with {data[:16]!r}" if data else "empty image") from None
    except (DamagedSampleError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of nearly every type
        raise DamagedSampleError(f"the image does not decode: {first_line(error)}") from None


def is_large_jpeg(data: bytes, enough_side: int) -> bool:
    """Whether `decode_image` would reduce it."""
    with contextlib.suppress(ValueError, KeyError):
        return min(simplejpeg.decode_jpeg_header(data)[:2]) >= 2 * enough_side
    return False


def visible_copy(image: Image.Image) -> Image.Image:
    """`visible_rgb` for a caller's image, which several threads may hold while Pillow has yet to decode it."""
    with _ONE_AT_A_TIME:
        return visible_rgb(image)


def orientation_of(data: bytes) -> int:
    """The EXIF orientation that `decode_image` has applied to these bytes; 1 is none."""
    with _opened(data) as image:
        return exif_orientation(image)


def has_16_bits(data: bytes) -> bool:
    """Whether each channel of a picture that decodes is stored in 16 bits."""
    if data.startswith(b"\x89PNG"):  # Pillow reports 16-bit colour as plain RGB
        return data[24] == 16
    with _opened(data) as image:
        return image.mode.startswith("I;16")


def _decode_plain_jpeg(data: bytes, max_pixels: int, enough_side: int | None) -> Pixels | None:
    """Most JPEGs in shards cannot be rotated, for they have neither EXIF nor XMP. Pillow need not parse those."""
    if data.startswith(b"\xff\xd8") and not _has_metadata(data):
        with contextlib.suppress(ValueError, KeyError):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            is_reduced = enough_side and min(height, width) >= 2 * enough_side
            if colours in ("YCbCr", "Gray") and not is_reduced and not 0 < max_pixels < height * width:
                return simplejpeg.decode_jpeg(data, colorspace="RGB")
    return None


def _has_metadata(jpeg: bytes) -> bool:
    """Whether an APP1 segment, or anything unforeseen, comes before the first scan."""
    place = 2
    while (marker := jpeg[place : place + 2]) in _PLAIN_SEGMENTS:
        place += 2 + int.from_bytes(jpeg[place + 2 : place + 4], "big")
    return marker != b"\xff\xda"


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    formats = _formats_for(data)
    with _SETTINGS, Image.open(io.BytesIO(data), formats=formats) as image:
        yield image


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Our limits in place of Pillow's, and none of its warnings about metadata."""
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, _MAX_PNG_METADATA
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits


class _SharedSettings:
    """They belong to the whole process, so the first thread to come sets them and the last to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._users, self._changes = threading.Lock(), 0, contextlib.ExitStack()
        os.register_at_fork(after_in_child=self._renew_lock)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._changes.enter_context(_our_settings())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._changes.close()

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


_SETTINGS = _SharedSettings()


def _formats_for(data: bytes) -> tuple[str, ...]:
    if not data.startswith(_HEIC_MARKS, 4) or b"avif" in data[8:64]:  # AVIF shares the container
        return _FORMATS
    try:
        import pillow_heif
    except ImportError:
        raise DamagedSampleError("it is a HEIC image; install clipmill with the [heic] extra") from None
    pillow_heif.register_heif_opener()
    return ("HEIF",)
