"""Paste Fashion-MNIST's pictures on generated backdrops, to get boxes and masks in COCO's formats.

The pictures and their classes are Zalando Research's (Han Xiao, Kashif Rasul and Roland Vollgraf; MIT licence).
On Debian or Ubuntu: apt-get install dataset-fashion-mnist. Run this as `python -m tools.fashion_collages`.
"""

import argparse
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from clipmill.recipes.regions.collages import Collages
from tools.fashion_mnist import CLASS_NAMES, TEMPLATE, read_idx

SCENE_SIDE, CLOSE_UP_SIDE = 84, 28
_BACKGROUND = 16  # darker pixels are taken to lie around the garment


def collages_of(source: Path, split: str) -> Collages:
    images, labels = (read_idx(source / f"{split}-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1"))

    def draw(draws: random.Random, size: int) -> tuple[int, Image.Image]:
        number = draws.randrange(len(labels))
        grey = Image.fromarray(images[number])
        outline = Image.fromarray(np.where(images[number] > _BACKGROUND, 255, 0).astype(np.uint8))
        thing = Image.merge("RGBA", (grey, grey, grey, outline))
        return int(labels[number]), thing.resize((size, size), Image.Resampling.BICUBIC)

    return Collages(CLASS_NAMES, draw, SCENE_SIDE, seed=split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="gets close-ups/, train/, val/, annotations/ and classes.txt")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the idx files")
    parser.add_argument("--close-ups", type=int, default=60_000, metavar="N", help="captioned pictures of one class")
    parser.add_argument("--train", type=int, default=8_000, metavar="N", help="scenes of the training pictures")
    parser.add_argument("--val", type=int, default=1_000, metavar="N", help="scenes of the test pictures")
    arguments = parser.parse_args()
    if not (arguments.source / "train-images-idx3-ubyte.gz").is_file():
        sys.exit(f"No Fashion-MNIST in {arguments.source}. Install dataset-fashion-mnist, or give --source.")
    train, output = collages_of(arguments.source, "train"), arguments.output
    train.write_close_ups(output / "close-ups", arguments.close_ups, CLOSE_UP_SIDE, TEMPLATE)
    train.write_scenes(output, "train", arguments.train, with_masks=False)
    train.write_class_names(output / "classes.txt")
    collages_of(arguments.source, "t10k").write_scenes(output, "val", arguments.val, with_masks=True)
    print(f"{arguments.close_ups:,} close-ups and {arguments.train:,} + {arguments.val:,} scenes in {output}")


if __name__ == "__main__":
    main()
