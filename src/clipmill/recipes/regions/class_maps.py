"""The report's pictures, each beside the nearest class of every cell before training and after it."""

import colorsys
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clipmill.distributed import World
from clipmill.errors import DamagedSampleError
from clipmill.images.crop import fitted_size
from clipmill.images.decode import Pixels, decode_image
from clipmill.images.encode import encode_image
from clipmill.recipes.recipe import Trained
from clipmill.recipes.regions.annotations import regions_of
from clipmill.recipes.regions.class_names import read_vocabulary
from clipmill.recipes.regions.class_vectors import ClassVectors
from clipmill.recipes.regions.options import RegionOptions
from clipmill.recipes.regions.panoptic import PanopticTask
from clipmill.recipes.regions.region_data import classes_in_data
from clipmill.recipes.regions.student import embed_classes
from clipmill.recipes.shared.examples import draw_records, first_task
from clipmill.report.gallery import Card, Gallery, Line
from clipmill.sources.records import Record
from clipmill.towers.dense import dense_tower
from clipmill.towers.tower import ClipModel

_PICTURES = 8
_NAMED_CLASSES = 8
_PANEL = 192
_GAP = 4
_JPEG_QUALITY = 85
_UNNAMED = (128, 128, 128)
_COLOURS = [
    tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(n * 3 % 8 / 8, 0.85 - 0.3 * (n % 2), 0.95))
    for n in range(_NAMED_CLASSES)
]


class _Picture(NamedTuple):
    pixels: Pixels
    labels: set[int]  # that are annotated in it


def class_maps(trained: Trained[RegionOptions]) -> Gallery | None:
    """Of the validation file's pictures and classes, or else the training data's. None if no class has a name."""
    config, data = trained.config, trained.data
    records: Iterable[Record]
    if task := first_task(trained, PanopticTask):
        classes, records, origin = task.classes, draw_records(task.source, len(task.source)), "Validation images"
    elif named := read_vocabulary(config.class_names) if config.class_names else classes_in_data(config):
        classes = ClassVectors.open(named, config.class_template or config.template, None, "")
        first = data.streams[0] if data.streams else None
        records = first.records_in(first.shards[0]) if first else draw_records(data.source, len(data.source))
        origin = "Training images"
    else:
        return None
    pictures = list(itertools.islice(_readable(records, config.max_image_pixels, bool(task)), _PICTURES))
    vectors = embed_classes(classes, trained.model, trained.built, World(trained.device), config)
    start, side = trained.built.start().model.to(trained.device).eval(), config.det_image_size or 0
    cards = [
        _card(picture, [_class_map(model, picture, side, vectors) for model in (start, trained.model)], classes.names)
        for picture in pictures
    ]
    explanation = (
        f"{origin}, each beside the nearest of {len(classes):,} classes for every cell: before training, then after. "
        "The commonest classes are named with their shares of the cells, and the rest are grey."
    )
    if task:
        explanation += " Those that are annotated in the image are in bold green."
    return Gallery("Classes of the cells, before and after", explanation, cards, is_wide=True)


def _readable(records: Iterable[Record], max_pixels: int, is_annotated: bool) -> Iterator[_Picture]:
    def read(record: Record) -> _Picture:
        pixels = decode_image(record.image, max_pixels)
        return _Picture(pixels, set(regions_of(record, pixels)["label"].tolist() if is_annotated else ()))

    for record in records:
        with suppress(DamagedSampleError):
            yield read(record)


def _class_map(model: ClipModel, picture: _Picture, side: int, vectors: Tensor) -> Tensor:
    """At the panel's size, without the canvas's padding."""
    tower = dense_tower(model)
    canvas, _ = tower.canvas(Image.fromarray(picture.pixels), side)
    nearest = (tower(canvas[None].to(vectors.device))[0].permute(1, 2, 0) @ vectors.T).argmax(2).cpu()
    height, width = fitted_size((picture.pixels.shape[0], picture.pixels.shape[1]), (_PANEL, _PANEL))
    cell_of_pixel = torch.arange(_PANEL) * len(nearest) // _PANEL
    return nearest[cell_of_pixel[:height, None], cell_of_pixel[:width]]


def _card(picture: _Picture, maps: list[Tensor], names: Sequence[str]) -> Card:
    before, after = (Counter(each.flatten().tolist()) for each in maps)
    colours = dict(zip((label for label, _ in (before + after).most_common()), _COLOURS, strict=False))
    height, width = maps[0].shape
    photo = Image.fromarray(picture.pixels).resize((width, height), Image.Resampling.BICUBIC)
    palette = np.array([colours.get(label, _UNNAMED) for label in range(len(names))], np.uint8)
    grey = photo.convert("L").convert("RGB")
    panels = [photo, *(Image.blend(grey, Image.fromarray(palette[each.numpy()]), 0.75) for each in maps)]
    strip = Image.new("RGB", (3 * width + 2 * _GAP, height), "white")
    for number, panel in enumerate(panels):
        strip.paste(panel, (number * (width + _GAP), 0))
    lines = [
        Line(
            f"{names[label]}: {before[label] / before.total():.0%} \N{RIGHTWARDS ARROW} "
            f"{after[label] / after.total():.0%}",
            is_right=label in picture.labels,
            colour=int.from_bytes(bytes(colour)),
        )
        for label, colour in colours.items()
    ]
    return Card(encode_image(np.asarray(strip), "jpg", _JPEG_QUALITY), lines)
