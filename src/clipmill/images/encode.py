"""From pixels back to bytes."""

import io

from PIL import Image

from clipmill.errors import DamagedSampleError, first_line
from clipmill.images.decode import Pixels

_FORMATS = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP"}


def encode_image(pixels: Pixels, extension: str, quality: int, longest_side: int | None = None) -> bytes:
    """Shrinks to `longest_side`, and never enlarges."""
    image, encoded = Image.fromarray(pixels), io.BytesIO()
    if longest_side:
        image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    try:
        image.save(encoded, _FORMATS[extension], quality=quality)
    except (OSError, ValueError) as error:  # the formats have size limits of their own
        raise DamagedSampleError(f"the image does not encode as {extension}: {first_line(error)}") from None
    return encoded.getvalue()


def common_extension(data: bytes) -> str | None:
    """By content, if this is one of the formats that every WebDataset loader reads."""
    if data.startswith(b"\xff\xd8\xff"):
        return "jpg"
    if data.startswith(b"\x89PNG"):
        return "png"
    return "webp" if data[:4] + data[8:12] == b"RIFFWEBP" else None
