"""Choosing the pictures that a gallery shows."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from clipmill.errors import DamagedSampleError
from clipmill.evaluation.task import RunEvaluation, Task
from clipmill.images.decode import Pixels
from clipmill.images.encode import encode_image
from clipmill.recipes.recipe import Trained
from clipmill.report.gallery import Card, Line
from clipmill.sources.captioned_images import CaptionedImages
from clipmill.sources.pair_reader import PairReader
from clipmill.sources.records import Record, Source

SomeTask = TypeVar("SomeTask", bound=Task)
PICTURES = 12
_RECORDS = 64
_CAPTIONS_A_RECORD = 5
_LONGEST_RUN = 16
_LONGEST_CAPTION = 160
_THUMBNAIL_SIDE = 224
_JPEG_QUALITY = 80


class Picture(NamedTuple):
    pixels: Pixels
    captions: list[str]  # its own


class Pairs(NamedTuple):
    pictures: Iterator[Picture]
    captions: Iterable[str]  # of all the records that were drawn
    origin: str


def first_task(trained: Trained, kind: type[SomeTask]) -> SomeTask | None:
    tasks = (evaluation.task for evaluation in trained.evaluations if isinstance(evaluation, RunEvaluation))
    return next((task for task in tasks if isinstance(task, kind)), None)


def pairs_to_show(trained: Trained, validation: CaptionedImages | None) -> Pairs:
    """From the `validation` data, or else the training data."""
    if validation:
        read = PairReader(validation.captions, trained.config.max_image_pixels, blur_field=None)
        return _pairs(draw_records(validation.source, validation.count), read, "Validation images")
    source, streams = trained.data.source, trained.data.streams
    run = min(trained.config.read_run or 1, _LONGEST_RUN, len(source))  # a bucket charges for each request
    records = streams[0].records_in(streams[0].shards[0]) if streams else draw_records(source, len(source), run)
    origin = "Training images, which the model may have seen"
    return _pairs(itertools.islice(records, _RECORDS), PairReader.from_options(trained.config), origin)


def draw_records(source: Source, among_first: int, run: int = 1) -> list[Record]:
    """The same in every run, so that runs can be compared."""
    count = min(_RECORDS if run == 1 else _RECORDS // 2, among_first)
    starts = random.Random(0).sample(range(among_first // run), count // run)
    return source.read([start * run + offset for offset in range(run) for start in starts])


def readable(records: Iterable[Record], read: Callable[[Record], Picture]) -> Iterator[Picture]:
    for record in records:
        with suppress(DamagedSampleError):
            yield read(record)


def card_of(picture: Picture, lines: list[Line], note: str) -> Card:
    return Card(encode_image(picture.pixels, "jpg", _JPEG_QUALITY, _THUMBNAIL_SIDE), lines, note)


def shortened(caption: str) -> str:
    return caption if len(caption) <= _LONGEST_CAPTION else caption[:_LONGEST_CAPTION] + "\N{HORIZONTAL ELLIPSIS}"


def _pairs(records: Iterable[Record], read: PairReader, origin: str) -> Pairs:
    # A table may give a picture several rows.
    first_records: dict[bytes, Record] = {}
    own: dict[bytes, list[str]] = {}
    for record in records:
        with suppress(DamagedSampleError):
            own[record.image] = own.get(record.image, []) + read.captions.all_of(record)[:_CAPTIONS_A_RECORD]
            first_records.setdefault(record.image, record)
    pictures = readable(first_records.values(), lambda record: Picture(read(record, 0)[0], own[record.image]))
    return Pairs(pictures, itertools.chain(*own.values()), origin)
