"""Shortening very long pictures, so that a library's evaluation resize takes bounded memory."""

from PIL import Image

_MOST_ASPECT = 32
_ENOUGH_TO_SQUASH = 8192


def within_aspect(image: Image.Image, resize_mode: str) -> Image.Image:
    """Drops only what the resize and crop of `resize_mode` would lose anyway. Ordinary pictures pass untouched."""
    longest = _MOST_ASPECT * min(image.size)
    if resize_mode == "longest" or max(image.size) <= longest:
        return image
    if resize_mode == "squash":  # the short side may be enlarged before the long one is reduced
        return squashed_to(image, max(longest, _ENOUGH_TO_SQUASH))
    left, top = (max(0, side - longest) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


def squashed_to(image: Image.Image, longest: int) -> Image.Image:
    """With no side over `longest`."""
    if max(image.size) <= longest:
        return image
    return image.resize((min(image.width, longest), min(image.height, longest)), Image.Resampling.BOX)
