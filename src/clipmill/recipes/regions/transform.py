"""From records to square canvases, the regions on them, and the crops that a teacher sees."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipmill.contracts import Batch
from clipmill.data.augment import resized_crop
from clipmill.images.crop import Box, fitted_size
from clipmill.images.decode import Pixels, decode_image
from clipmill.recipes.regions.annotations import regions_of
from clipmill.sources.records import Record

Boxes = NDArray[np.float32]  # rows of left, top, right and bottom, in pixels
_SEED_LIMIT = 1 << 24  # part of the run's definition: it decides the federated classes


class Chosen(NamedTuple):
    boxes: Boxes
    labels: NDArray[np.int32] | None = None


Chooser = Callable[[Record, Pixels, random.Random], Chosen]


@dataclass(frozen=True)
class GridCells:
    """Some cells of a random grid over the picture."""

    shapes: Sequence[tuple[int, int]]  # rows and columns
    most: int

    def __call__(self, record: Record, pixels: Pixels, draws: random.Random) -> Chosen:
        rows, columns = draws.choice(self.shapes)
        cells = np.array(draws.sample(range(rows * columns), min(self.most, rows * columns)))
        corners = np.stack([cells % columns, cells // columns], axis=1)
        cell_size = [pixels.shape[1] / columns, pixels.shape[0] / rows] * 2
        return Chosen((np.concatenate([corners, corners + 1], axis=1) * cell_size).astype(np.float32))


@dataclass(frozen=True)
class Proposals:
    """Some of the file's boxes, less those whose area is not that of a square with a side in `sides`."""

    most: int
    sides: tuple[float, float]

    def __call__(self, record: Record, pixels: Pixels, draws: random.Random) -> Chosen:
        boxes = regions_of(record, pixels)["box"]
        boxes = boxes[draws.sample(range(len(boxes)), min(self.most, len(boxes)))]
        return Chosen(boxes[has_usable_area(boxes, self.sides)])


@dataclass(frozen=True)
class LabelledBoxes:
    most: int

    def __call__(self, record: Record, pixels: Pixels, draws: random.Random) -> Chosen:
        regions = regions_of(record, pixels)[: self.most]
        return Chosen(regions["box"].copy(), regions["label"].copy())


@dataclass(frozen=True)
class RegionReader:
    choose: Chooser
    max_pixels: int

    def __call__(self, record: Record, seed: int) -> tuple[Pixels, Chosen]:
        pixels = decode_image(record.image, self.max_pixels)
        return pixels, self.choose(record, pixels, random.Random(seed))


@dataclass(frozen=True)
class RegionTransform:
    """A batch has a row of `images` and `seeds` for each picture, and one of the rest for each region: no padding.

    `pictures` says whose a region is, and `slots` its number there. `boxes` are shares of the canvas's side.
    """

    read: RegionReader
    side: int
    crop_size: tuple[int, int] | None = None  # if a teacher needs `crops`
    crop_scale: float = 1

    def sample(self, record: Record, seed: int) -> Batch:
        pixels, (boxes, labels) = self.read(record, seed)
        sample = {
            "images": canvas_of(pixels, self.side)[None],
            "seeds": torch.tensor([seed % _SEED_LIMIT]),
            "boxes": shares_of_canvas(boxes, pixels),
            "slots": torch.arange(len(boxes)),
        }
        if labels is not None:
            sample["labels"] = torch.from_numpy(labels).long()
        if self.crop_size:
            sample["crops"] = crops_of(pixels, enlarged(boxes, self.crop_scale), self.crop_size)
        return sample

    def collate(self, samples: Sequence[Batch]) -> Batch:
        batch = join_pictures(samples)
        # For a teacher that is to see only the pictures with regions.
        batch["occupied"], batch["among_occupied"] = batch["pictures"].unique(return_inverse=True)
        return batch


def join_pictures(samples: Sequence[Batch]) -> Batch:
    pictures = torch.repeat_interleave(torch.tensor([len(sample["boxes"]) for sample in samples]))
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]} | {"pictures": pictures}


def grid_shapes(max_split: int, *, finer: bool) -> list[tuple[int, int]]:
    """No side has more than twice the other's cells. DenseVLM's are `finer`: no single row, and more columns."""
    return [
        (rows, columns)
        for rows in range(1 + finer, max_split + 1)
        for columns in range(-(-rows // 2) + finer, min(2 * rows, max_split) + 1)
    ]


def has_usable_area(boxes: Boxes, sides: tuple[float, float]) -> NDArray[np.bool_]:
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return (sides[0] ** 2 <= areas) & (areas <= sides[1] ** 2)


def enlarged(boxes: Boxes, scale: float | NDArray[np.float64]) -> Boxes:
    """About their centres."""
    margins = (boxes[:, 2:] - boxes[:, :2]) * (scale - 1) / 2
    return np.concatenate([boxes[:, :2] - margins, boxes[:, 2:] + margins], axis=1).astype(np.float32)


def shares_of_canvas(boxes: Boxes, pixels: Pixels) -> Tensor:
    return torch.from_numpy(boxes / np.float32(max(pixels.shape[:2])))


def canvas_of(pixels: Pixels, side: int) -> Tensor:
    """The whole picture in the top left of a black square: height x width x RGB."""
    canvas = torch.zeros(side, side, 3, dtype=torch.uint8)
    _paste(pixels, Box(0, 0, pixels.shape[1], pixels.shape[0]), canvas, centred=False)
    return canvas


def crops_of(pixels: Pixels, boxes: Boxes, size: tuple[int, int]) -> Tensor:
    """What each box has of the picture, in the centre of a black frame."""
    crops, limits = torch.zeros(len(boxes), *size, 3, dtype=torch.uint8), np.array(pixels.shape[1::-1])
    starts = boxes[:, :2].round().clip(0, limits - 1)
    sizes = (boxes[:, 2:].round().clip(0, limits) - starts).clip(1)
    for crop, box in zip(crops, np.concatenate([starts, sizes], axis=1).astype(int).tolist(), strict=True):
        _paste(pixels, Box(*box), crop, centred=True)
    return crops


def _paste(pixels: Pixels, box: Box, frame: Tensor, *, centred: bool) -> None:
    height, width = fitted_size((box.height, box.width), (frame.shape[0], frame.shape[1]))
    top, left = ((frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2) if centred else (0, 0)
    resized = resized_crop(pixels, box, (height, width), "bicubic")
    frame[top : top + height, left : left + width] = resized.permute(1, 2, 0)
