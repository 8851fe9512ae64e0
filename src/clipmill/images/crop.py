"""Where to crop a picture for training."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from clipmill.options.data import Augmentation


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def crop_box(width: int, height: int, settings: Augmentation, draws: random.Random) -> Box:
    """A box with the distribution of torchvision's `RandomResizedCrop`."""
    narrowest, widest = settings.ratio
    for _ in range(10):
        area = width * height * draws.uniform(*settings.scale)
        aspect = math.exp(draws.uniform(math.log(narrowest), math.log(widest)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws.random() * (width - across + 1)), int(draws.random() * (height - down + 1))
            return Box(left, top, across, down)
    across, down = max(1, min(width, round(height * widest))), max(1, min(height, round(width / narrowest)))
    return Box((width - across) // 2, (height - down) // 2, across, down)


def shaped_like(width: int, height: int, settings: Augmentation) -> Augmentation:
    """For NaFlex, where a crop's aspect ratio is a multiple of the picture's own."""
    return settings.model_copy(update={"ratio": tuple(ratio * width / height for ratio in settings.ratio)})


def enough_side(size: Sequence[int], settings: Augmentation) -> int:
    """The shortest side of a picture from which even the smallest crop need not be enlarged to `size`."""
    narrowest = min(settings.ratio[0], 1 / settings.ratio[1], 1)
    return math.ceil(max(size) / math.sqrt(min(settings.scale[0], 1) * narrowest))


def describe_crop(shape: tuple[int, ...], settings: Augmentation, seed: int) -> dict[str, object]:
    """A picture's size, and the box that training takes of it under a seed, if that is ours to choose."""
    height, width, _ = shape
    crop = None if settings.use_timm else list(crop_box(width, height, settings, random.Random(seed)))
    return {"width": width, "height": height, "crop": crop}


def fitted_size(size: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int]:
    """The largest height and width of the same shape that the frame holds."""
    scale = min(frame[0] / size[0], frame[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
