"""Drawn scenes with captions, so that the demo needs no download."""

import io
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from clipmill.seeds import derive_seed
from clipmill.shards.writer import Sample, write_classification_set, write_shards

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (50, 90, 230),
    "yellow": (240, 215, 40),
    "purple": (160, 60, 200),
    "tangerine": (245, 140, 30),  # captions and prompts put "a" before a colour, so none begins with a vowel
}
BACKGROUNDS = {"black": (20, 20, 20), "grey": (110, 110, 110), "white": (235, 235, 235)}
_ARM = 0.3
# Outlines within the unit square.
SHAPES: dict[str, list[tuple[float, float]]] = {
    "circle": [(math.cos(n * math.pi / 16), math.sin(n * math.pi / 16)) for n in range(32)],
    "square": [(-0.9, -0.9), (0.9, -0.9), (0.9, 0.9), (-0.9, 0.9)],
    "triangle": [(0, -1), (1, 0.9), (-1, 0.9)],
    "cross": [
        corner
        for x, y in ((1, 0), (0, 1), (-1, 0), (0, -1))
        for corner in ((x + _ARM * y, y - _ARM * x), (x - _ARM * y, y + _ARM * x), (_ARM * (x - y), _ARM * (y + x)))
    ],
    "bar": [(-1, -_ARM), (1, -_ARM), (1, _ARM), (-1, _ARM)],
}
CLASS_NAMES = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
_CAPTIONS = (
    "{thing}",
    "a {thing}",
    "a drawing of a {thing}",
    "a {size} {thing}",
    "a {thing} on a {background} background",
    "a {size} {thing} on {background}",
)
_SIDE = 32
_OVERSAMPLING = 3


def write_scenes(folder: Path, train_count: int, test_count: int) -> None:
    """Write captioned shards to `train/`, and other scenes with labels to `unseen/`."""
    write_shards(folder / "train", _scenes("train", train_count), shard_size=5000)
    write_classification_set(folder / "unseen", _scenes("unseen", test_count), CLASS_NAMES, ["a drawing of a {c}"])


def described_scenes(split: str, count: int) -> Iterator[Sample]:
    """Each with the one caption that is right for it."""
    return _scenes(split, count, ["one {thing} on a {background} background"])


def _scenes(split: str, count: int, captions: Sequence[str] = _CAPTIONS) -> Iterator[Sample]:
    for number in range(count):
        yield f"{number:06}", _draw_scene(random.Random(derive_seed(split, number)), captions)


def _draw_scene(draws: random.Random, captions: Sequence[str]) -> dict[str, bytes]:
    label = draws.randrange(len(CLASS_NAMES))
    colour, shape = CLASS_NAMES[label].split()
    background = draws.choice(list(BACKGROUNDS))
    radius = draws.uniform(0.26, 0.42)
    centre_x, centre_y = (draws.uniform(radius, 1 - radius) for _ in range(2))
    side = _SIDE * _OVERSAMPLING

    def shade(rgb: tuple[int, int, int]) -> tuple[int, ...]:
        return tuple(min(255, max(0, channel + draws.randint(-15, 15))) for channel in rgb)

    image = Image.new("RGB", (side, side), shade(BACKGROUNDS[background]))
    outline = [((centre_x + radius * x) * side, (centre_y + radius * y) * side) for x, y in SHAPES[shape]]
    ImageDraw.Draw(image).polygon(outline, fill=shade(COLOURS[colour]))
    encoded = io.BytesIO()
    image.reduce(_OVERSAMPLING).save(encoded, "JPEG", quality=95)
    size = "large" if radius > 0.34 else "small"
    caption = draws.choice(captions).format(thing=CLASS_NAMES[label], size=size, background=background)
    return {"jpg": encoded.getvalue(), "txt": caption.encode(), "cls": b"%d" % label}
