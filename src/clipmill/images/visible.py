"""The image as a viewer shows it, in 8-bit RGB."""

import contextlib
import struct

import numpy as np
from PIL import ExifTags, Image, ImageOps

_NEARLY_WHITE = 224
_VANISHING_SHARE = 0.98


def visible_rgb(image: Image.Image) -> Image.Image:
    """Apply EXIF rotation, bring deep greys into 8 bits, and put what is transparent on a background."""
    if exif_orientation(image) != 1:
        with contextlib.suppress(ValueError, TypeError, struct.error):  # other EXIF fields may be broken
            image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bit_grey(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "black" if _vanishes_on_white(image) else "white")
    canvas.paste(image, mask=image)
    return canvas


def exif_orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return int(value) if value in range(2, 9) else 1


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # Floating-point and 32-bit files do not state their range: take the smallest usual one that fits.
    peak = float(values.max())
    white = 65535 if image.mode.startswith("I;16") else next(top for top in (1, 255, 65535, peak) if peak <= top)
    return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))


def _vanishes_on_white(image: Image.Image) -> bool:
    """Whether the drawing is light throughout; one with dark lines or colours shows best on white."""
    step = max(1, max(image.size) // 512)
    size = (max(1, image.width // step), max(1, image.height // step))
    pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST))
    opacity = pixels[..., 3]
    darkest = np.minimum(np.minimum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    return bool(opacity[darkest >= _NEARLY_WHITE].sum() > _VANISHING_SHARE * opacity.sum())
