"""Shards that stand in for img2dataset's output: crops of real photographs with web-like captions.

The photographs are from the MATE desktop's backgrounds, and the captions from the Open Clip Art Library.
"""

import io
import itertools
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from clipmill.shards.writer import Sample, write_shards
from tools.open_clip_art import LIBRARY, caption_of, drawings

PHOTOS = Path("/usr/share/backgrounds/mate/nature")
SAMPLES = 4096
# The peer needs a shard for each worker.
SHARDS = 16
CAPTIONS_THAT_FILL_THE_CONTEXT = 16


def ensure_shards(folder: Path, captions_joined: int = 1, *, generated: bool = False) -> str:
    """Write the shards unless they exist, and return their pattern. `generated` ones need no Debian packages."""
    if generated:
        folder = folder.with_name(f"generated-{folder.name}")
    if not (folder / "sizes.json").exists():
        material = _generated_material() if generated else _debians_material()
        write_shards(folder, _samples(*material, captions_joined), SAMPLES // SHARDS)
    return str(folder / f"{{00000..{SHARDS - 1:05}}}.tar")


def ensure_small_shard(folder: Path, count: int) -> str:
    """The first samples alone, for a job of many epochs."""
    if not (folder / "sizes.json").exists():
        write_shards(folder, itertools.islice(_samples(*_debians_material(), 1), count), count)
    return str(folder / "00000.tar")


def _debians_material() -> tuple[list[Image.Image], list[str]]:
    photos = [Image.open(path).convert("RGB") for path in sorted(PHOTOS.glob("*.jpg"))]
    captions = list(filter(None, map(caption_of, drawings(LIBRARY, "svg"))))
    if not photos or not captions:
        sys.exit("The benchmark's data comes from Debian: apt-get install mate-backgrounds openclipart-svg")
    return photos, captions


def _generated_material() -> tuple[list[Image.Image], list[str]]:
    """scikit-learn's two photographs, tiled, and captions with a median of 12 tokens and a long tail."""
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(np.tile(pixels, (2, 2, 1))) for pixels in load_sample_images().images]
    draws, words = random.Random(0), ["photo", "of", "a", "red", "flower", "and", "old", "tower", "near", "water"]
    lengths = [math.ceil(draws.lognormvariate(math.log(12), 0.7)) for _ in range(SAMPLES)]
    return photos, [" ".join(draws.choices(words, k=length)) for length in lengths]


def _samples(photos: list[Image.Image], captions: list[str], captions_joined: int) -> Iterator[Sample]:
    draws = random.Random(0)
    for number in range(SAMPLES):
        photo, (width, height) = draws.choice(photos), draws.sample([512, draws.randint(288, 512)], k=2)
        left, top = draws.randint(0, photo.width - width), draws.randint(0, photo.height - height)
        encoded = io.BytesIO()
        photo.crop((left, top, left + width, top + height)).save(encoded, "JPEG", quality=95)
        caption = " ".join(draws.choice(captions) for _ in range(captions_joined))
        yield f"{number:06}", {"jpg": encoded.getvalue(), "txt": caption.encode()}
